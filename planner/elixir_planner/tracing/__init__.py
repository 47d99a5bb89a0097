"""Runs one step on tensors that have shapes but no memory, and records what the search needs."""
