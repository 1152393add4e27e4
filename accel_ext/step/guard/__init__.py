"""What keeps a step's fast paths right: trial runs, the check's decisions, and falling back."""
