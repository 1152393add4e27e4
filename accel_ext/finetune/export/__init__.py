"""Writing the trained model as the base's own folder, or as an adapter."""
