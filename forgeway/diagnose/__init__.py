"""`forgeway diagnose`: rules that name the known failures, and an analyst for the others. Private."""
