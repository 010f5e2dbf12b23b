"""`forgeway rescore`: corrections to stored rewards."""
