"""Calling a transformers model, and finding out which fast paths suit it."""
