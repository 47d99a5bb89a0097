"""Streams, and the buffers that hold weights, gradients and optimizer state."""
