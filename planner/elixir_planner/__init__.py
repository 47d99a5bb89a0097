"""Finds where every tensor of a training job should live, without allocating any of them."""

from elixir_planner.plan.hardware import Hardware

from .api import search, simple_search
from .errors import ElixirError, InfeasibleError
from .plan import Plan

__all__ = ["ElixirError", "Hardware", "InfeasibleError", "Plan", "search", "simple_search"]
