"""Training scripts. Installed as `accel_ext.recipes`."""
