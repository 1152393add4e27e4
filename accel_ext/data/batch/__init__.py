"""Stage 6: from tokens to rows, and from rows to each process's batches."""
