"""Tensor parallelism: tensors of which each rank holds a shard."""
