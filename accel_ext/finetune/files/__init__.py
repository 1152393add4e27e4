"""Reading and writing a model's files piece by piece."""
