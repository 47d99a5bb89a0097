"""Finds where every tensor of a training job should live, without allocating any of them."""

from .errors import ElixirError, InfeasibleError
from .hardware import Hardware
from .plan import Plan
from .searching import search, simple_search

__all__ = ["ElixirError", "Hardware", "InfeasibleError", "Plan", "search", "simple_search"]
