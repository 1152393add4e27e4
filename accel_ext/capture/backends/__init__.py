"""What records and replays a graph: CUDA graphs on a GPU, and a tape on a CPU."""
