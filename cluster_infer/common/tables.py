"""Write tables of results."""

import csv
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Any

from cluster_infer.common.storage import atomic_path

__all__ = ["write_csv"]


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return f"{value:.6g}"
    # A spreadsheet would run such a name as a formula.
    return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_csv(path: str | PathLike[str], header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write rows of text and numbers atomically, in UTF-8; text stays text in a spreadsheet."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([_cell(value) for value in row] for row in (header, *rows))
