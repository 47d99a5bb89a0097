"""Moves weights and optimizer state between shards, full tensors and files."""
