"""Compares training by a plan with DDP."""
