"""The flat buffers that hold gradients and moments, and the formats of their values."""
