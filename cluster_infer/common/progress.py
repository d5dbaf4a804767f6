"""Progress bars for long host-side loops."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn
from rich.progress import track as rich_track

__all__ = ["track", "waiting"]

T = TypeVar("T")


def track(items: Iterable[T], description: str, *, show: bool, total: int | None = None) -> Iterator[T]:
    """Yield ``items``, with a bar on standard error if ``show``; a log file gets only the finished bar."""
    if show:
        yield from rich_track(items, f"{description:<24}", total=total, console=Console(stderr=True))
    else:
        yield from items


@contextmanager
def waiting(description: str, *, show: bool) -> Iterator[None]:
    """A pulsing bar and a clock, for one compiled call that cannot report how far it is."""
    columns = f"{description:<24}", BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True, quiet=not show)) as bar:
        task = bar.add_task(description, total=None)
        yield
        bar.update(task, total=1, completed=1)
