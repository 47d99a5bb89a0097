"""Runs a test function on several ranks, each in a process of its own."""

import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preload"])
# The fork server starts with a fresh sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))


def _main(function, args, rank, size, folder, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    backend = "gloo"
    if torch.cuda.is_available():
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo")
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True
        backend = "cpu:gloo,cuda:nccl"
    try:
        dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=size)
        pipe.send((True, function(*args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    pipe.recv()  # Stay alive, since the others may still be talking to this rank.


def run_ranks(size, function, *args, timeout=200, may_die=()):
    """Each rank's result, which must not hold tensors. Fails with the first rank's traceback."""
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes, results = {}, [], {}
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            processes.append(_CONTEXT.Process(target=_main, args=(function, args, rank, size, folder, theirs)))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        deadline = time.monotonic() + timeout
        try:
            while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"ranks {[pipes[pipe] for pipe in waiting]} hang"
                for pipe in ready:
                    try:
                        passed, value = pipe.recv()
                    except EOFError:
                        passed, value = pipes[pipe] in may_die, "it died"
                    assert passed, f"rank {pipes[pipe]} failed: {value}"
                    results[pipes[pipe]] = value
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [results[rank] for rank in range(size)]
