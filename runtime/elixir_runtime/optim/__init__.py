"""Applies the user's optimizer to each shard where it lives."""
