"""Compiling the step for GPUs that are only described, and counting what it would launch."""
