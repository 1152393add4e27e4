"""The output projection and the cross-entropy, computed a chunk of tokens at a time."""
