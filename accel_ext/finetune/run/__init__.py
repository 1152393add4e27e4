"""The parts of a run: its data, optimizer, folder, state, evaluation and signals."""
