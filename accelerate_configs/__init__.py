"""Launch profiles for `accelerate launch --config_file`. Installed as `accel_ext.profiles`."""
