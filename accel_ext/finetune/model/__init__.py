"""Loading the model and its tokenizer, and choosing what trains."""
