"""Starting a process: its device, its process group and its seeds."""

import os
import socket

import torch
import torch.distributed as dist

from elixir_planner.utils import system


def gpu_device() -> torch.device:
    """This rank's GPU, or the CPU where there is none."""
    return torch.device("cuda", system.gpu_index()) if torch.cuda.is_available() else torch.device("cpu")


def local_world_size(default: int = 1) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", default))


def init_distributed() -> None:
    """Join the launcher's process group, with NCCL on GPUs and gloo on CPUs. Alone, make a group of one."""
    device = gpu_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if local_world_size() > torch.cuda.device_count():
            # NCCL refuses two ranks on one card, unless they seem to be on different hosts.
            os.environ.setdefault("NCCL_HOSTID", f"{socket.gethostname()}-{os.environ.get('RANK')}")
            if os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE"):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if dist.is_initialized():
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
