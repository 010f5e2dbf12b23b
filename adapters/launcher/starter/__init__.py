"""`forgeway init`, and the files that it writes."""
