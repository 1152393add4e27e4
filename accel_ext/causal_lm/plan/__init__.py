"""Estimating a run's memory from a config alone."""
