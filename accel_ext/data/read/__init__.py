"""Stage 1: from file names to records."""
