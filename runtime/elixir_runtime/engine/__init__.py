"""Follows a plan's schedule as the model runs."""
