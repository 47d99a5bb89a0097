"""Keeps the caller's modes and transforms out of the runtime's own work."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._C._dynamo import eval_frame

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def outside_modes(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A tensor made in inference mode cannot be written by another thread, and one made in `torch.func` has no data."""

    @functools.wraps(function)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not (torch.is_inference_mode_enabled() or torch._C._are_functorch_transforms_active()):
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
            return function(*args, **kwargs)

    return run


def never_compiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Like `torch.compiler.disable` for a function that C++ calls, but at no cost per call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
