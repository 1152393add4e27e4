"""Watching a run for what a graph cannot repeat, and undoing a run."""
