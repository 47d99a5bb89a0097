"""Hardware profiles: the capacities and speeds from which the cost model predicts a plan's time."""

import dataclasses
import os
import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal

from elixir_planner.errors import ElixirError
from elixir_planner.utils import serde, system
from elixir_planner.utils.units import MIB, slug

FORMAT_VERSION = 1
USUAL_RANKS_PER_HOST = 8
_MAY_BE_ZERO = (
    "context_bytes",
    "capability",
    "communicator_bytes",
    "host_8bit_speed",
    "host_weights_speed",
    "host_moments_speed",
    "disk_read_bandwidth",
    "disk_duplex_bandwidth",
)
# By the driver's full name. A PCIe, NVL, laptop or MIG variant has other rates, and another size.
_PROFILE_OF_CARD = {
    None: "cpu",
    "NVIDIA A10G": "a10g",
    "NVIDIA A100-SXM4-40GB": "a100-40gb",
    "NVIDIA A100-SXM4-80GB": "a100",
    "NVIDIA B200": "b200",
    "NVIDIA GeForce RTX 3090": "rtx3090",
    "NVIDIA GeForce RTX 4090": "rtx4090",
    "NVIDIA GeForce RTX 5090": "rtx5090",
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H100 PCIe": "h100-pcie",
    "NVIDIA H200": "h200",
    "NVIDIA L4": "l4",
    "NVIDIA L40S": "l40s",
    "NVIDIA RTX A6000": "a6000",
    "Tesla T4": "t4",
}
_OTHER_SPELLINGS = {"a10080gb": "a100", "a10080": "a100", "a10040": "a100-40gb", "h100sxm": "h100"}


@dataclass(frozen=True)
class Hardware:
    """One device and its host. Bandwidths are bytes per second; update rates, AdamW parameters per second."""

    name: str
    kind: Literal["cuda", "cpu"]
    source: Literal["measured", "datasheet"]
    description: str
    device_bytes: int
    context_bytes: int
    host_bytes: int
    devices_per_host: int
    half_flops: float
    float_flops: float
    attention_flops: float
    convolution_flops: float
    memory_bandwidth: float
    strided_bandwidth: float
    kernel_seconds: float
    launch_seconds: float
    upload_bandwidth: float
    download_bandwidth: float
    duplex_bandwidth: float
    host_bandwidth: float
    device_update_rate: float
    host_update_rate: float
    link_bandwidth: float
    network_bandwidth: float
    collective_seconds: float
    capability: int = 0  # CUDA's compute capability without the dot, such as 86. 0 if it is not known.
    communicator_bytes: int = 0  # The device memory of one NCCL communicator. 0 if it was not measured.
    machine: str = ""  # The `machine_id` of the machine that was calibrated, unless it was busy.
    # The rest are 0 if they were not measured.
    host_8bit_speed: float = 0.0  # The CPU's update rate with 8-bit state, as a multiple of `host_update_rate`.
    disk_read_bandwidth: float = 0.0
    disk_duplex_bandwidth: float = 0.0  # In each direction, while an update reads and writes.
    host_weights_speed: float = 0.0  # Like `host_8bit_speed`, for each sweep of an update that defers its moments.
    host_moments_speed: float = 0.0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            least = 0 if field.name in _MAY_BE_ZERO or field.name.endswith("_seconds") else 1
            if field.type in (int, float) and not least <= value < float("inf"):
                raise ElixirError(f"the profile's {field.name} must be at least {least}, not {value}")

    @property
    def traced_capability(self) -> int:
        """0 for a CPU. A card that does not tell is taken for an A100."""
        return (self.capability or 80) if self.kind == "cuda" else 0

    @property
    def library_bytes(self) -> int:
        """cuBLAS keeps a workspace for the forward thread and one for backward's. A plan counts them as activations."""
        return 66 * MIB if self.kind == "cuda" else 0

    def is_measured_here(self) -> bool:
        return bool(self.machine) and self.machine == system.machine_id()

    def save(self, path: str | os.PathLike[str]) -> None:
        serde.write_text(path, serde.to_json(self, FORMAT_VERSION))

    @classmethod
    def load(cls, name_or_path: str | os.PathLike[str]) -> "Hardware":
        """Read a profile file, or a bundled profile by name."""
        text = os.fspath(name_or_path)
        if not Path(text).expanduser().is_file() and not re.search(r"[/\\]|\.json$", text, re.IGNORECASE):
            if (name := _spellings().get(_plain(text))) is None:
                raise ElixirError(
                    f"unknown hardware {text[:100]!r}: choose from {', '.join(bundled_names())}, "
                    "or give the path of a profile from `elixir-plan calibrate`"
                )
            return _read_bundled(name)
        return serde.read_file(cls, text, FORMAT_VERSION, "make one with `elixir-plan calibrate`")


def _plain(name: str) -> str:
    return slug(name).removeprefix("nvidia").removeprefix("geforce")


def _spellings() -> dict[str, str]:
    of_cards = {_plain(card): name for card, name in _PROFILE_OF_CARD.items() if card}
    return {**_OTHER_SPELLINGS, **of_cards, **{_plain(name): name for name in bundled_names()}}


def bundled_for_card(card: str | None) -> Hardware | None:
    """The profile of this very card, or of a CPU if there is no card."""
    return _read_bundled(_PROFILE_OF_CARD[card]) if card in _PROFILE_OF_CARD else None


def is_bundled(hardware: Hardware) -> bool:
    return hardware.name in bundled_names() and hardware == _read_bundled(hardware.name)


def _read_bundled(name: str) -> Hardware:
    data = resources.files("elixir_profiles").joinpath(f"{name}.json").read_bytes()
    return serde.from_json(Hardware, data, FORMAT_VERSION)


def bundled_names() -> list[str]:
    files = resources.files("elixir_profiles").iterdir()
    return sorted(file.name.removesuffix(".json") for file in files if file.name.endswith(".json"))
