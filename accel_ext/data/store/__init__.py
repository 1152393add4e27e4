"""Stage 5: tokenising documents, and keeping the tokens on disk or in a window."""
