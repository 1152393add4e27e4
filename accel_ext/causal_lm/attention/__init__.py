"""Attention with masks that read nothing from the device, or with no mask at all."""
