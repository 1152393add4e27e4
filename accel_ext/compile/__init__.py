"""Compiling a model's repeated blocks, and rewriting their linear layers first."""
