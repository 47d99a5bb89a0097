"""Finds out how much state an optimizer keeps, and whether it can be sharded."""
