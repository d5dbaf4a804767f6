"""Progress bars for long host-side loops."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import track as rich_track

__all__ = ["track"]

T = TypeVar("T")


def track(items: Iterable[T], description: str, *, show: bool, total: int | None = None) -> Iterator[T]:
    """Yield ``items``, with a bar on standard error if ``show``; a log file gets only the finished bar."""
    if show:
        yield from rich_track(items, f"{description:<24}", total=total, console=Console(stderr=True))
    else:
        yield from items
