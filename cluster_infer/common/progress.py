"""Progress bars for long host-side loops."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import track as rich_track

__all__ = ["fraction_bar", "track", "waiting"]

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


@contextmanager
def fraction_bar(description: str, *, show: bool) -> Iterator[Callable[[float, str], None]]:
    """Yield a function that takes the share done and a note, for work whose steps cannot be counted ahead."""
    columns = f"{description:<24}", BarColumn(20), TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, "{task.fields[note]}", console=Console(stderr=True, quiet=not show)) as bar:
        task = bar.add_task(description, total=1, note="preparing")
        yield lambda done, note: bar.update(task, completed=done, note=note)
