"""Recording a function once and replaying it: CUDA graphs on a GPU, a tape on CPU."""
