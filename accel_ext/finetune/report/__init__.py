"""What a run tells the user: summaries, notes, progress and results."""
