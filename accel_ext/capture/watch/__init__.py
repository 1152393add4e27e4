"""Noticing what the user has changed, so that nothing concluded from the earlier state is used again."""
