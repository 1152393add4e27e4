"""Ways of saving a step's memory that change only its time."""
