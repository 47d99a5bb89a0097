"""Finds a one-pass Adam kernel for a processor: Triton on a GPU, C on a CPU. Either may be unavailable."""

import ctypes
import functools
import hashlib
import math
import os
import platform
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch

from elixir_planner.errors import ElixirError
from elixir_planner.modeling.optimizer_probe.adam_variants import TORCH_KEYS as KEYS
from elixir_planner.modeling.optimizer_probe.copies import StateLayout
from elixir_planner.utils import system
from elixir_runtime.utils.observability import logger

from .args import Hyper, Operands
from .codebook import codebooks

_SOURCE = Path(__file__).with_name("adam.c")
_FLAGS = ["-O3", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-fopenmp", "-shared", "-fPIC"]
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")  # Compilers stop at 256 bits otherwise.


Kernel = Callable[[Operands, Hyper, torch.Tensor, int], None]  # Then: the gradient's factor, and CPU threads.


class Part(IntEnum):
    """What a call of the CPU's kernel writes."""

    ALL = 0
    WEIGHTS = 1
    MOMENTS = 2


def covers(kind: type, options: dict[str, Any], layout: StateLayout) -> bool:
    """Whether this is torch's own Adam or AdamW, with options and state that the kernels can take."""
    if kind not in (torch.optim.Adam, torch.optim.AdamW) or options["amsgrad"]:
        return False
    return not layout or ("step" in layout.scalars and all(key in layout.keys for key in KEYS))


def next_layout(layout: StateLayout) -> StateLayout:
    step = torch.tensor(float(layout.scalars.get("step", 0)) + 1, dtype=torch.float32, device="cpu")
    return StateLayout(layout.keys or KEYS, {**layout.scalars, "step": step})


def hyperparameters(options: dict[str, Any], step: float) -> Hyper:
    lr, weight_decay = float(options["lr"]), float(options["weight_decay"])
    beta1, beta2 = map(float, options["betas"])
    decoupled = options["decoupled_weight_decay"]
    return Hyper(
        sign=-1.0 if options["maximize"] else 1.0,
        l2=0.0 if decoupled else weight_decay,
        decay=1 - lr * weight_decay if decoupled else 1.0,
        mix1=1 - beta1,
        beta2=beta2,
        mix2=1 - beta2,
        step_size=lr / (1 - beta1**step),
        correction2=1 / math.sqrt(1 - beta2**step),
        eps=float(options["eps"]),
    )


@functools.cache
def find_kernel(device: torch.device, dtype: torch.dtype, is_8bit: bool = False) -> Kernel | None:
    covered = (
        (torch.float32, torch.bfloat16, torch.float16) if device.type == "cuda" else (torch.float32, torch.bfloat16)
    )
    if dtype not in covered:
        return None
    try:
        if device.type == "cpu":
            kernel: Kernel = functools.partial(_run_c, _load_c())
        else:
            from . import adam_triton

            adam_triton.warm_up(device, dtype, is_8bit)
            kernel = adam_triton.run
    except Exception as error:  # Whatever a missing or broken compiler raises, torch's own kernels still work.
        logger.info("Using torch's Adam for %s on %s, as the one-pass kernel failed to build: %s", dtype, device, error)
        if torch.cuda.is_available():
            warnings.warn(
                f"could not build the one-pass Adam kernel for the {device.type} ({error}). Using torch's, which is "
                "slower than the plan assumes. Install a C compiler, or run `elixir-plan calibrate` and search again",
                stacklevel=2,
            )
        return None
    logger.info("Using the one-pass Adam kernel for %s on %s", dtype, device)
    return kernel


def runs_in_parts(operands: Operands, hyper: Hyper) -> bool:
    """Whether `run_part` can write the moments after the weights. With an L2 penalty, they need the old weights."""
    weights = operands.weights
    is_separable = weights.is_cpu and not operands.scales and hyper.l2 == 0
    return is_separable and find_kernel(weights.device, weights.dtype, False) is not None


def run_part(operands: Operands, hyper: Hyper, factor: torch.Tensor, threads: int, part: Part) -> None:
    _run_c(_load_c(), operands, hyper, factor, threads, part)


@functools.cache
def _load_c() -> Any:
    cpu = system.cpu_fields()
    features = cpu.get("flags") or cpu.get("Features") or platform.node()
    digest = hashlib.sha256(_SOURCE.read_bytes() + repr((_FLAGS, features)).encode()).hexdigest()[:16]
    library = system.cache_folder() / f"adam-{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # Other ranks may be building it too.
            built = Path(folder) / library.name
            command = [os.environ.get("CC", "cc"), *_FLAGS, str(_SOURCE), "-o", str(built), "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=120)
            os.replace(built, library)
    function = ctypes.CDLL(str(library)).adam_step
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int]
    function.restype = None
    return function


def _run_c(
    function: Any, operands: Operands, hyper: Hyper, factor: torch.Tensor, threads: int, part: Part = Part.ALL
) -> None:
    operands.check(len(KEYS))
    weights, remainder, grad, state, scales = operands
    if not weights.is_cpu or weights.dtype not in (torch.float32, torch.bfloat16):
        raise ElixirError(f"the CPU's Adam kernel was given {weights.dtype} on {weights.device}. Please report this")
    values = (ctypes.c_float * len(hyper))(hyper.sign * float(factor), *hyper[1:])
    tensors = (weights, remainder, grad, *state, *(scales or (None, None)), codebooks(weights.device))
    fields = [*(0 if tensor is None else tensor.data_ptr() for tensor in tensors), len(weights), grad.itemsize]
    function((ctypes.c_int64 * len(fields))(*fields), values, threads, part)
