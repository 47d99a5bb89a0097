"""Finds where every tensor of a training run should live, without allocating any of them."""

from .api import search, simple_search
from .errors import ElixirError, InfeasibleError
from .plan import Plan
from .plan.hardware import Hardware

__all__ = ["ElixirError", "Hardware", "InfeasibleError", "Plan", "search", "simple_search"]
