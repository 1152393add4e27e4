"""Stage 3: choosing the documents to hold out, and keeping their copies from training."""
