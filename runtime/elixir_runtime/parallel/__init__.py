"""Tensor and pipeline parallelism around the engine."""
