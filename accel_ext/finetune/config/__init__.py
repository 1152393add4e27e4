"""From flags, YAML files and an earlier run's settings to `Options` and an `Accelerator`."""
