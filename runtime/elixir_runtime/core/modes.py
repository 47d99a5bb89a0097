"""Keeps the caller's autograd mode out of the runtime's own tensors."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

_Arguments, _Result = ParamSpec("_Arguments"), TypeVar("_Result")


def outside_inference(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A tensor made in inference mode cannot be written by another thread, such as a lane's or gloo's."""

    @functools.wraps(function)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return function(*args, **kwargs)

    return run
