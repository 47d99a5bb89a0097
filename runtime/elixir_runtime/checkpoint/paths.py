"""Reads the path of a checkpoint's folder."""

import os
from pathlib import Path

from elixir_planner.errors import ElixirError


def folder_named(path: str | os.PathLike[str]) -> Path:
    """Absolute, so that a later change of directory does not move a save that is under way."""
    if not isinstance(path, str | os.PathLike) or not str(path).strip():
        raise ElixirError(f"the path must name a folder, and is {path!r}")
    if "://" in str(path):
        raise ElixirError(f"{path} is a URL. Give a folder on a mounted file system")
    return Path(path).expanduser().absolute()
