"""Measures this machine for `elixir-plan calibrate`, with the runtime's own buffers, streams and kernels.

Under torchrun every rank takes part in the collectives, and rank 0 measures the rest alone. With `--quick`,
which a search uses, each rate is timed for a third as long.

A search waits for this process, so it uses nothing that imports torch's compiler. That would double its start.
"""

import contextlib
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from elixir_planner.cost.chunk_cost import UPDATE_BYTES
from elixir_planner.errors import ElixirError
from elixir_planner.modeling.optimizer_probe.copies import NO_STATE
from elixir_planner.plan.hardware import USUAL_RANKS_PER_HOST, Hardware, bundled_for_card
from elixir_planner.plan.placement import DISK_BUFFERS, SCRATCH_TILE_NUMEL, Tier
from elixir_planner.plan.storage import BLOCK_NUMEL, SCALE_DTYPE
from elixir_planner.utils import system
from elixir_planner.utils.launcher import current_launch
from elixir_planner.utils.log import logger
from elixir_planner.utils.units import GIB, MIB, format_bytes
from elixir_runtime.comm.groups import Communicator
from elixir_runtime.memory.allocator import Allocator
from elixir_runtime.memory.disk import DiskFile, folder_of, is_in_memory
from elixir_runtime.memory.disk_queue import DiskQueue
from elixir_runtime.memory.streams import Streams
from elixir_runtime.optim.kernels import adam
from elixir_runtime.optim.kernels.args import Operands
from elixir_runtime.optim.step_fn import Rule
from elixir_runtime.utils.env import gpu_device, init_distributed

from .calibrate_links import measure_collectives, measure_communicator

# One process cannot time a collective. For a card with no bundled profile: a PCIe 4 link and 100 Gbit Ethernet.
_ASSUMED_LINKS = (2.0e10, 1.0e10, 3e-5)
_IDLE_FRACTION = 0.7  # With less of its cores to itself, a calibration does not describe the machine.
THIN_LAUNCHES = 1022.25  # What a trace counts in a step of `thin_model`.
_ADAMW = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
_ADAMW |= {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True}


class _Loss(torch.autograd.Function):
    """A loss that costs nothing and has a given gradient. Passing that to `autograd.grad` would import SymPy."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        ctx.gradient = gradient
        return output.new_empty(())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.gradient, None


class _Bench:
    def __init__(self, device: torch.device, is_quick: bool) -> None:
        self.device, self.on_gpu, self.is_quick = device, device.type == "cuda", is_quick
        self._patience = 1 / 3 if is_quick else 1.0
        self.streams, self.memory = Streams(device, True, system.core_count()), Allocator(device)

    def seconds(self, work: Callable[[], object], window: float = 0.3) -> float:
        """The mean time of `work` when it is repeated for about `window` seconds."""
        count, window = 1, window * self._patience
        for following in (window * self._patience, window, 0):  # A warm-up, an estimate, and the measurement.
            self.streams.synchronize()
            started = time.perf_counter()
            for _ in range(count):
                work()
            self.streams.synchronize()
            each = (time.perf_counter() - started) / count
            count = max(1, min(int(following / each), 100 * count))
        return each

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16, grad: bool = False) -> torch.Tensor:
        return torch.randn(shape, device=self.device).to(dtype).requires_grad_(grad)

    def flops(self, function: Callable[..., torch.Tensor], inputs: list[torch.Tensor], count: float) -> float:
        """The rate of a forward and a backward pass that take `count` operations together.

        Products are never timed quickly on a GPU, which runs them faster until it reaches its power limit.
        """
        seed = torch.randn_like(function(*inputs))
        window = 0.3 / self._patience if self.on_gpu and function is functional.linear else 0.3
        return count / self.seconds(lambda: torch.autograd.grad(_Loss.apply(function(*inputs), seed), inputs), window)


def _compute(bench: _Bench) -> dict[str, float]:
    half = torch.bfloat16 if not bench.on_gpu or torch.cuda.is_bf16_supported(False) else torch.float16
    rates, size = {}, 4096 if bench.on_gpu else 256
    for name, dtype in (("half_flops", half), ("float_flops", torch.float32)):
        operands = [
            bench.random(2 * size, size, dtype=dtype, grad=True),
            bench.random(size, size, dtype=dtype, grad=True),
        ]
        rates[name] = bench.flops(functional.linear, operands, 12 * size**3)
    dtype, length = (half, 2048) if bench.on_gpu else (torch.float32, 128)
    operands = [bench.random(4, length, 16, 128, dtype=dtype, grad=True).transpose(1, 2) for _ in range(3)]
    rates["attention_flops"] = bench.flops(
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        operands,
        3.5 * 2 * operands[0].numel() * length,
    )
    # A smaller batch would time a slow host's launches instead.
    images = bench.random(1024 if bench.on_gpu else 2, 28, 28, 128, dtype=dtype, grad=True).permute(0, 3, 1, 2)
    filters = bench.random(128, 3, 3, 128, dtype=dtype, grad=True).permute(0, 3, 1, 2)
    count = 6 * images.numel() * 128 * 9 * dtype.itemsize / 2
    rates["convolution_flops"] = bench.flops(lambda x, w: functional.conv2d(x, w, padding=1), [images, filters], count)

    # On a CPU, a new result of this size would time its page faults instead.
    x, y, z = (bench.random(8192 if bench.on_gpu else 2048, 4096, dtype=dtype) for _ in range(3))
    rates["memory_bandwidth"] = 3 * x.nbytes / bench.seconds(lambda: torch.add(x, y, out=z))
    rates["strided_bandwidth"] = 2 * x.nbytes / bench.seconds(lambda: torch.mul(x, y[0], out=z))
    return rates


def thin_model() -> tuple[nn.Module, torch.Tensor]:
    """Too thin to keep the device busy, and deep enough that waking autograd's thread counts for little."""
    layers = (layer for _ in range(60) for layer in (nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()))
    return nn.Sequential(*layers), torch.randn(2, 4, 8)


def _launch_timer(bench: _Bench) -> Callable[[], float]:
    """Times what the host needs for each operator."""
    model, x = thin_model()
    model, x = model.to(bench.device), x.to(bench.device)
    parameters = list(model.parameters())
    return lambda: bench.seconds(lambda: torch.autograd.grad(model(x).sum(), parameters), 0.1) / THIN_LAUNCHES


def _kernel_overhead(bench: _Bench) -> dict[str, float]:
    if not bench.on_gpu:  # A launch is all the overhead that there is.
        return {"kernel_seconds": 0.0}
    x, graph = torch.zeros(64, device=bench.device), torch.cuda.CUDAGraph()
    x.add_(1)
    with torch.cuda.graph(graph):
        for _ in range(200):
            x.add_(1)
    return {"kernel_seconds": bench.seconds(graph.replay, 0.05) / 200}


def _rates(bench: _Bench) -> dict[str, float]:
    """A shared host's cores can be half again as slow for seconds on end, so launches are timed between the rest."""
    time_launch, rates = _launch_timer(bench), dict[str, float]()
    samples = [time_launch() for _ in range(2)]
    for measure in (_compute, _kernel_overhead, _host_path):
        rates |= measure(bench)
        samples += [time_launch() for _ in range(2)]
    return {"launch_seconds": statistics.median(samples)} | rates


def _update(bench: _Bench, tier: Tier, numel: int, is_8bit: bool = False) -> Callable[..., object]:
    """One AdamW step of bf16 weights, as the runtime would run it in `tier`. It may be asked for one part of that."""
    dtypes = (torch.bfloat16, torch.int16, torch.bfloat16, *[torch.uint8 if is_8bit else torch.float32] * 2)
    weights, remainder, grad, *state = (bench.memory.zeros(tier, numel, dtype, pin=False) for dtype in dtypes)
    scales = [bench.memory.zeros(tier, numel // BLOCK_NUMEL, SCALE_DTYPE, pin=False) for _ in state if is_8bit]
    weights.fill_(0.02), grad.fill_(0.01)
    layout = adam.next_layout(NO_STATE)
    rule = Rule(torch.optim.AdamW, _ADAMW, _ADAMW, layout, adam.next_layout(layout))
    factor = torch.ones((), dtype=torch.float64, device=weights.device)
    scratch = numel if weights.is_cuda else SCRATCH_TILE_NUMEL
    stream, operands = (
        bench.streams.cpu if tier == "host" else bench.streams.compute,
        Operands(weights, remainder, grad, tuple(state), tuple(scales)),
    )

    def update(part: adam.Part | None = None) -> object:
        if part is None:
            return stream.run(lambda: rule.apply(operands, factor, scratch, bench.streams.cpu_threads))
        return stream.run(lambda: rule.apply_part(operands, factor, bench.streams.cpu_threads, part))

    return update


def host_sample_numel(on_gpu: bool) -> int:
    """How many parameters the host's rates are timed on. Each takes 26 bytes in all.

    A server's CPU has hundreds of MB of cache, which no model's state fits, so the sample must be far larger than that.
    """
    numel = 2**28 if on_gpu else 2**24
    while numel > 2**24 and 64 * numel > system.host_memory()[0]:
        numel //= 2
    return numel


def _host_path(bench: _Bench) -> dict[str, float]:
    has_kernel = adam.find_kernel(torch.device("cpu"), torch.bfloat16, True) is not None
    numel = host_sample_numel(bench.on_gpu) if has_kernel else 2**24  # Else memory does not limit the update.
    streams, size, device_numel = bench.streams, min(2 * numel, 128 * MIB), min(numel // 2, 2**26)
    host = [itertools.cycle(bench.memory.zeros("host", 2 * numel, torch.uint8).split(size)) for _ in range(2)]
    device = [bench.memory.zeros("device", size, torch.uint8) for _ in range(2)]

    def upload() -> None:
        streams.upload.run(lambda: device[0].copy_(next(host[0]), non_blocking=True))

    def download() -> None:
        streams.download.run(lambda: next(host[1]).copy_(device[1], non_blocking=True))

    def both() -> None:
        upload()
        download()

    update = _update(bench, "host", numel)
    duplex, alone = bench.seconds(both), bench.seconds(update, 1.0)
    rounds = max(round(alone / duplex), 1)

    def everything() -> None:
        update()
        for _ in range(rounds):
            both()

    def speed_of(work: Callable[[], object]) -> float:
        return alone / bench.seconds(work) if has_kernel else 0.0

    combined = (numel * UPDATE_BYTES + 2 * rounds * size) / bench.seconds(everything, 1.0)
    return {
        "upload_bandwidth": size / bench.seconds(upload),
        "download_bandwidth": size / bench.seconds(download),
        "duplex_bandwidth": size / duplex,
        "host_bandwidth": max(combined, numel * UPDATE_BYTES / alone),
        "host_update_rate": numel / alone,
        "host_8bit_speed": speed_of(_update(bench, "host", numel, True)),
        "host_weights_speed": speed_of(lambda: update(adam.Part.WEIGHTS)),
        "host_moments_speed": speed_of(lambda: update(adam.Part.MOMENTS)),
        "device_update_rate": device_numel / bench.seconds(_update(bench, "device", device_numel)),
    }


def _disk(bench: _Bench, size_bytes: int) -> dict[str, float]:
    """The disk tier's folder, through the runtime's own queue. One that is unusable or in RAM stays unmeasured."""
    folder, tile_bytes, queue = folder_of(None), 32 * MIB, DiskQueue(bench.streams)
    if is_in_memory(folder):
        logger.warning("elixir-planner: %s is in RAM, so no disk was measured", folder)
        return {}
    try:
        file = DiskFile(folder, size_bytes)
    except ElixirError as error:
        logger.warning("elixir-planner: no disk was measured: %s", error)
        return {}
    stored = file.zeros(size_bytes, torch.uint8)
    queue.allocate(bench.memory, DISK_BUFFERS * tile_bytes)

    def rate(writes_back: bool) -> float:
        started = time.perf_counter()
        for start in range(0, size_bytes, tile_bytes):
            queue.visit([stored[start : start + tile_bytes]], [], lambda _, arrived: arrived, writes_back)
        bench.streams.synchronize()
        return size_bytes / (time.perf_counter() - started)

    with contextlib.closing(file):
        noise = torch.randint(256, (tile_bytes,), dtype=torch.uint8)  # Some drives and file systems compress.
        for start in range(0, size_bytes, tile_bytes):
            stored[start : start + tile_bytes].copy_(noise)
        return {"disk_duplex_bandwidth": rate(True), "disk_read_bandwidth": rate(False)}


def calibrate(is_quick: bool = False) -> Hardware | None:
    """The profile, on rank 0."""
    device, launch = gpu_device(), current_launch()
    ranks = launch.world_size if launch else 1
    local_ranks = (launch.ranks_per_host if launch else None) or ranks
    bundled, (link, network, latency) = bundled_for_card(system.card_name()), _ASSUMED_LINKS
    if bundled is not None:
        link, network, latency = bundled.link_bandwidth, bundled.network_bandwidth, bundled.collective_seconds
    links, communicator_bytes = "collectives assumed, not measured", 0
    if ranks > 1:
        init_distributed()
        comm = Communicator(None, device, 120)
        communicator_bytes = measure_communicator(comm, device)
        link, latency = measure_collectives(comm, device)
        network = link if ranks > local_ranks else network
        links = f"collectives measured on {ranks} ranks"
        rank = dist.get_rank()
        dist.destroy_process_group()
        if rank:
            return None
        time.sleep(3)  # The other ranks use the cores while they exit.
    torch.set_num_threads(system.core_count())
    name, host_bytes = "CPU", system.host_memory()[1]
    device_bytes, context_bytes, capability = host_bytes, 0, 0
    if device.type == "cuda":
        torch.cuda.set_device(device)
        name, (free, device_bytes) = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)
        # Beyond that it is the memory of other processes, such as the one that searches.
        context_bytes = min(device_bytes - free, bundled.context_bytes if bundled else GIB)
        major, minor = torch.cuda.get_device_capability(device)
        capability = 10 * major + minor
    with ThreadPoolExecutor(1) as compiler:  # The C kernel is built while Triton builds the GPU's.
        compiler.submit(adam.find_kernel, torch.device("cpu"), torch.bfloat16, False)
        bench = _Bench(device, is_quick)
        if bench.on_gpu:
            adam.find_kernel(device, torch.bfloat16, False)
    watch = system.CoreWatch()
    rates = _rates(bench)
    is_busy = watch.available_fraction() < _IDLE_FRACTION
    rates |= _disk(bench, 128 * MIB if is_quick or not bench.on_gpu else 4 * GIB)
    return Hardware(
        name=name.removeprefix("NVIDIA ").lower(),
        kind="cuda" if bench.on_gpu else "cpu",
        source="measured",
        description=f"{name}, {system.core_count()} cores, {format_bytes(host_bytes)}, "
        f"torch {torch.__version__}; {links}{'; other work had some of the cores' if is_busy else ''}",
        device_bytes=device_bytes,
        context_bytes=context_bytes,
        host_bytes=host_bytes,
        devices_per_host=max(torch.cuda.device_count(), USUAL_RANKS_PER_HOST),
        link_bandwidth=link,
        network_bandwidth=network,
        collective_seconds=latency,
        capability=capability,
        communicator_bytes=communicator_bytes,
        machine="" if is_busy else system.machine_id(),
        **{key: float(f"{value:.4g}") for key, value in rates.items()},
    )


if __name__ == "__main__":
    try:
        if profile := calibrate("--quick" in sys.argv[1:-1]):
            profile.save(sys.argv[-1])
    except ElixirError as error:
        sys.exit(str(error))
    sys.stderr.flush()
    os._exit(0)  # A search is waiting, and unloading torch takes a second.
