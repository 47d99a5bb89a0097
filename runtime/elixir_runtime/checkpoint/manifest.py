"""The one file that says what a checkpoint holds. Replacing it is the moment at which a save takes effect."""

import json
import os
import re
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any

from elixir_planner.errors import ElixirError

from .safetensors_io import sync

FORMAT_VERSION = 1
NAME = "elixir-checkpoint.json"
REMEDY = "Copy the checkpoint again, or resume from an earlier one"
_DATA = re.compile(r"shards-[0-9a-f]{16}")

Manifest = dict[str, Any]


def new_data_name() -> str:
    return f"shards-{uuid.uuid4().hex[:16]}"


def rank_file(data: Path, rank: int) -> Path:
    return data / f"rank-{rank:05d}.safetensors"


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def read(folder: Path) -> Manifest:
    path = folder / NAME
    if not path.is_file():
        inside = sorted(found.parent.name for found in folder.glob(f"*/{NAME}"))
        hint = f"Did you mean {folder / inside[-1]}?" if inside else "Give a folder that save_checkpoint() completed"
        if any(folder.glob("*.safetensors")):
            hint = "To start from exported weights, use ElixirModule(model, plan, weights=folder)"
        raise ElixirError(f"there is no checkpoint at {folder}: {NAME} is missing. {hint}")
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format_version"] != FORMAT_VERSION:
            raise ElixirError(
                f"{path} has format_version {manifest['format_version']}, and this release reads {FORMAT_VERSION}. "
                "Upgrade elixir-planner"
            )
        if manifest.pop("crc32") == _checksum(manifest) and _DATA.fullmatch(manifest["data"]):
            return dict(manifest)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ElixirError(f"{path} is damaged: it is cut off, or is not a manifest. {REMEDY}") from None
    raise ElixirError(f"{path} is damaged: it does not match its checksum. {REMEDY}")


def commit(folder: Path, manifest: Manifest) -> None:
    """Every rank's file must be complete and synced by now."""
    data = folder / manifest["data"]
    present = set(os.listdir(data))
    for rank in range(manifest["world_size"]):
        if rank_file(data, rank).name not in present:
            raise ElixirError(f"rank 0 cannot see what rank {rank} wrote. Save to one folder that all hosts share")
    manifest = {"format_version": FORMAT_VERSION, **manifest}
    (data / NAME).write_text(json.dumps({"crc32": _checksum(manifest), **manifest}, separators=(",", ":")) + "\n")
    for path in (data / NAME, data, folder):
        sync(path)
    os.replace(data / NAME, folder / NAME)
    sync(folder)


def sweep(folder: Path, current: str | None = None) -> None:
    """Delete the shards that the manifest does not name: those of earlier, failed and killed saves.

    `current` is the name that it holds, if the caller has just committed it.
    """
    try:
        if current is None and (folder / NAME).exists():
            current = read(folder)["data"]
        unused = [path for path in folder.iterdir() if _DATA.fullmatch(path.name) and path.name != current]
    except (ElixirError, OSError):  # Any of them may be the one that matters.
        return
    for path in unused:
        shutil.rmtree(path, ignore_errors=True)
