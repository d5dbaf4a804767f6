"""Where computations run, and how large batches fit in memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

from cluster_infer.common.progress import track
from cluster_infer.common.sharding import map_devices

__all__ = [
    "count_threads",
    "float64_on_cpu",
    "host_rng",
    "is_traced",
    "map_chunks",
    "map_threads",
    "share_cores",
]

_MAX_THREADS = 8


def _float64_device() -> Any:
    """The CPU; or a GPU, which has float64 too, if ``JAX_PLATFORMS`` leaves the CPU out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        if jax.default_backend() == "tpu":
            raise ValueError(
                "this step needs float64, which a TPU lacks: set JAX_PLATFORMS=tpu,cpu"
            ) from None
        return jax.local_devices()[0]


@contextmanager
def float64_on_cpu() -> Iterator[None]:
    """Compute in float64 on the CPU, which every host has, for this thread and block only."""
    # A mesh would take precedence over the default device.
    no_mesh = nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    with no_mesh, jax.enable_x64(True), jax.default_device(_float64_device()):
        yield


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_threads() -> int:
    """How many tasks are worth running side by side."""
    return min(_cores(), _MAX_THREADS)


def share_cores(tasks: int) -> Any:
    """A block in which BLAS leaves cores for parallel ``tasks``; its idle threads would spin on them."""
    return threadpool_limits(max(_cores() // max(min(tasks, _MAX_THREADS), 2), 1), user_api="blas")


def map_threads(
    function: Callable[[Any], Any], items: Sequence[Any], description: str, *, progress: bool
) -> list[Any]:
    """Apply a function that spends its time outside Python to ``items``, several at a time."""
    pool = ThreadPoolExecutor(count_threads())
    try:
        return list(track(pool.map(function, items), description, show=progress, total=len(items)))
    finally:
        pool.shutdown(cancel_futures=True)


def host_rng(key: jax.Array, *more: int) -> np.random.Generator:
    """A NumPy generator seeded by a JAX key, for draws on the host that are not worth a compilation."""
    return np.random.default_rng([*np.asarray(jax.random.key_data(key)), *more])


def is_traced(tree: Any) -> bool:
    """Whether ``jit``, ``vmap`` or ``grad`` hides any value of the pytree."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def map_chunks(function: Callable[..., Any], *arrays: Any, size: int) -> Any:
    """Apply a row-wise ``function`` to at most ``size`` rows of the pytrees ``arrays`` at a time.

    Memory is the output plus one chunk's work, under ``grad`` too. The function is compiled for one shape:
    the last chunk overlaps the one before it. The devices of a mesh share the same chunks among them.
    """
    rows = len(jax.tree.leaves(arrays)[0])
    if rows <= size:
        return function(*arrays)
    chunks = -(-rows // size)
    size = -(-rows // chunks)
    function = jax.checkpoint(function)

    def chunk(start: Any) -> Any:
        return function(*jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), arrays))

    if not jax.sharding.get_abstract_mesh().empty:
        starts = np.minimum(size * np.arange(chunks, dtype=np.int32), rows - size)
        parts = map_devices(lambda starts: jax.lax.map(chunk, starts), starts)
        return jax.tree.map(
            lambda x: jnp.concatenate([x.reshape(chunks * size, *x.shape[2:])[: rows - size], x[-1]]), parts
        )

    def write(number: jax.Array, output: Any) -> Any:
        start = jnp.minimum(number * size, rows - size)
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            output,
            chunk(start),
        )

    blank = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), jax.eval_shape(chunk, 0))
    return jax.lax.fori_loop(0, chunks, write, blank)
