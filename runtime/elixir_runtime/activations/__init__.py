"""Applies the plan's recomputation and activation offload to the blocks of an unmodified model."""
