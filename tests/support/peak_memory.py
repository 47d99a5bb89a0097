"""Measures what PyTorch's allocators hold, to check that a plan which says it fits does."""

import contextlib
import gc
import itertools

import torch


def cpu_allocations(work):
    """The sizes that the CPU's allocator hands out during `work()`, in order. What it takes back is negative."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def cpu_peak(work):
    return max(itertools.accumulate(cpu_allocations(work)))


@contextlib.contextmanager
def within(plan):
    """On a GPU. Wrap the model and train it inside, and run any reference outside."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield
    torch.cuda.synchronize()
    peak_bytes = torch.cuda.max_memory_allocated() - before
    assert peak_bytes <= plan.predicted.device_bytes + plan.predicted.reserve_bytes, f"{peak_bytes:,} bytes for\n{plan}"
