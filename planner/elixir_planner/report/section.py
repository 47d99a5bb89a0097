"""What the parts of an explanation are made of: a title, some sentences and a table."""

from collections.abc import Sequence
from dataclasses import dataclass

from elixir_planner.plan.summary import NEGLIGIBLE_SECONDS


@dataclass(frozen=True)
class Section:
    """The first row is the table's header. Its last `text_columns` columns are words and not figures."""

    title: str
    sentences: list[str]
    rows: Sequence[tuple[str, ...]] = ()
    text_columns: int = 0


def format_percent(part: float, total: float) -> str:
    return f"{part / total:.0%}" if total > NEGLIGIBLE_SECONDS else "-"
