"""What a plan holds, and the checks that make it safe to run."""

from .plan import Plan

__all__ = ["Plan"]
