"""The one training step: accumulate, update, compile."""
