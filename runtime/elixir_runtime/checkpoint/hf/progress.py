"""Tells the user how a long load is going. A short one prints nothing."""

import sys

from tqdm import tqdm

_QUIET_SECONDS = 3.0


class _LogLines:
    """A log cannot redraw a line, so it gets each state of the bar on a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            sys.stderr.write(f"{text.strip()}\n")
            sys.stderr.flush()


def progress_bar(label: str, total_bytes: int, shown: bool) -> tqdm:
    options = {} if sys.stderr.isatty() else {"file": _LogLines(), "mininterval": 10.0}
    return tqdm(
        desc=label, total=total_bytes, unit="B", unit_scale=True, delay=_QUIET_SECONDS, disable=not shown, **options
    )
