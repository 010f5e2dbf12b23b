"""`forgeway export`: episodes and weights, as files."""
