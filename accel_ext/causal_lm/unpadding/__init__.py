"""Removing the padding from a batch."""
