"""Tensor and pipeline parallelism: each rank's local model, and the search for the mesh that makes it."""
