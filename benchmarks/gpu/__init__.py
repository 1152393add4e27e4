"""The first run on a GPU, in pieces that each survive the failure of the others."""
