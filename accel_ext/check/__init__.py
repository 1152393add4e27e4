"""Comparing a step's whole fast path with the plain model, on the user's own device and data."""
