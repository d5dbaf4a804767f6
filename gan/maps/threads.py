"""Working ahead of a consumer, in order and in bounded memory."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

__all__ = ["run_ahead"]

T = TypeVar("T")


def run_ahead(function: Callable[[Any], T], items: Iterable[Any], threads: int = 1) -> Iterator[T]:
    """Yield ``function(item)`` for each item, while ``threads`` threads work on the next ones."""
    with ThreadPoolExecutor(threads) as pool:
        running: collections.deque[Future[T]] = collections.deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
