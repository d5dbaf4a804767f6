"""Applying a statistic of one map to any number of leading axes."""

from collections.abc import Callable
from typing import Any

import jax

from cluster_infer.common.devices import map_chunks

__all__ = ["over_maps"]

_ACCELERATOR_PIXELS = 2**24


def over_maps(statistic: Callable[[jax.Array], Any], x: jax.Array) -> Any:
    """``statistic`` of each ``(size, size, fields)`` map of ``x``, with bounded working memory.

    A CPU is fastest on one map at a time, which stays in its cache; an accelerator wants many.
    """
    flat = x.reshape(-1, *x.shape[-3:])
    many = max(1, _ACCELERATOR_PIXELS // x.shape[-2] ** 2)
    results = jax.lax.platform_dependent(
        flat,
        cpu=lambda flat: jax.lax.map(statistic, flat),
        default=lambda flat: map_chunks(jax.vmap(statistic), flat, size=many),
    )
    return jax.tree.map(lambda result: result.reshape(x.shape[:-3] + result.shape[1:]), results)
