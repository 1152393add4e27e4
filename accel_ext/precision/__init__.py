"""Which dtype each weight is stored in, and the checks that keep it so."""
