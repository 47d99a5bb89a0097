"""Modules that scale their input by a factor that changes with every call, each with another holder of that state."""

import itertools
import queue
import random
import threading
from collections import Counter, defaultdict, deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn


def wave(count):
    """A factor near 1 that is far from that of the counts next to it."""
    return 0.5 + count * 0.37 % 1


class TorchGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        return x * (torch.rand(x.shape, generator=self.generator) > 0.3).to(x.device)


class NumPyGenerators(nn.Module):
    def __init__(self):
        super().__init__()
        self.generators = np.random.default_rng(1), np.random.RandomState(2)

    def forward(self, x):
        return x * (0.5 + sum(generator.random() for generator in self.generators) / 2)


class PythonGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.options = {"noise": [random.Random(1)]}

    def forward(self, x):
        return x * (0.5 + self.options["noise"][0].random())


class Number(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.count += 1
        return x * wave(self.count)


class TensorAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = torch.zeros(())

    def forward(self, x):
        self.count += 1
        return x * wave(self.count)


class Buffer(TensorAttribute):
    def __init__(self):
        super().__init__()
        del self.count
        self.register_buffer("count", torch.zeros(()))


class Array(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = np.zeros(2)

    def forward(self, x):
        self.counts += 1
        return x * wave(float(self.counts[0]))


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.recent, self.counts, self.lists = deque([0], maxlen=2), Counter(), defaultdict(list, calls=[])

    def forward(self, x):
        self.recent.append(self.recent[-1] + 1)
        self.counts["calls"] += 1
        self.lists["calls"].append(None)
        return x * wave(self.recent[-1] + self.counts["calls"] + 2 * len(self.lists["calls"]))


class _Slotted:
    __slots__ = ("count",)


class NestedObjects(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = SimpleNamespace(inner=_Slotted(), lock=threading.Lock())

    def forward(self, x):
        with self.state.lock:
            self.state.inner.count = getattr(self.state.inner, "count", 0) + 1
        return x * wave(self.state.inner.count)


class Closure(nn.Module):
    def __init__(self):
        super().__init__()
        count = 0

        def advance():
            nonlocal count
            count += 1
            return count

        self.advance = advance

    def forward(self, x):
        return x * wave(self.advance())


class Iterator(nn.Module):
    """An iterator cannot be rewound, so a block that holds this module is never recomputed."""

    def __init__(self):
        super().__init__()
        self.counts = itertools.count()

    def forward(self, x):
        return x * wave(next(self.counts))


REPLAYED = (TorchGenerator, NumPyGenerators, PythonGenerator, Number, TensorAttribute, Buffer, Array, Containers)
REPLAYED += (NestedObjects, Closure)


def draw_scaler(draw: random.Random) -> nn.Module:
    """Not for use inside the model's own checkpoint, which advances the state twice in the reference too."""
    return nn.Identity() if draw.random() < 0.3 else draw.choice([*REPLAYED, Iterator])()


class Log:
    """Another thread writes to it, in several ways, whenever it is asked to."""

    def __init__(self):
        self.entries, self.count, self.total = [], 0, torch.zeros(())
        self.requests, self.answers = queue.Queue(), queue.Queue()

    def serve(self):
        while self.requests.get():
            self.entries.append(None)
            self.count += 1
            self.total.add_(1)
            self.answers.put(None)

    def ask(self):
        self.requests.put(True)
        self.answers.get()

    @property
    def asked(self):
        return self.answers.unfinished_tasks

    def is_whole(self):
        return len(self.entries) == self.count == self.total.item() == self.asked

    @contextmanager
    def served(self, start):
        thread = start(self)
        thread.start()
        try:
            yield
        finally:
            self.requests.put(False)
            thread.join()


def by_method(log):
    return threading.Thread(target=log.serve)


def by_closure(log):
    return threading.Thread(target=lambda: log.serve())


def by_argument(log):
    return threading.Thread(target=Log.serve, args=(log,))


def by_subclass(log):
    class Server(threading.Thread):
        def run(self):
            self.log.serve()

    thread = Server()
    thread.log = log
    return thread


_LOGS = []


def by_global(log):
    _LOGS[:] = [log]
    return threading.Timer(0, lambda: _LOGS[0].serve())


THREADS = (by_method, by_closure, by_argument, by_subclass, by_global)
