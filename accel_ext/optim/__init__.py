"""Optimizer updates over flat buffers, with hyperparameters on the device."""
