"""Predicts the memory and the time of a placement."""
