"""Applies an optimizer to flat shards, on the device or on the host."""
