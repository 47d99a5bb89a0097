"""Times a step, a save and a load of a model with many small parameters, where the cost per parameter shows."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from elixir_planner import simple_search
from elixir_runtime import ElixirModule, ElixirOptimizer, load_checkpoint, save_checkpoint


class Gains(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.gains = nn.ParameterList(torch.randn(8) for _ in range(count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (torch.stack(list(self.gains)) * x).square().mean()


@contextmanager
def timed(name: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{name:<16}{time.perf_counter() - wall:7.3f} s, and {time.process_time() - cpu:7.3f} s of CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=20_000)
    inner, x = Gains(parser.parse_args().parameters), torch.randn(8)
    model = ElixirModule(inner, simple_search(inner))
    optimizer = ElixirOptimizer(model, torch.optim.AdamW(model.parameters()))
    for _ in range(2):
        model(x).backward()
        with timed("optimizer.step"):
            optimizer.step()
            model.synchronize()
        optimizer.zero_grad()
    with tempfile.TemporaryDirectory() as folder:
        with timed("save_checkpoint"):
            save_checkpoint(folder, model, optimizer)
        with timed("load_checkpoint"):
            load_checkpoint(folder, model, optimizer)
    model.close()


if __name__ == "__main__":
    main()
