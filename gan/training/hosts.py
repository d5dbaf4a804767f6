"""Data-parallel training over every device of every process that `jax.distributed` has joined."""

import pickle
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from gan.maps.dataset import Maps, prefetch_maps

__all__ = ["fetch", "greatest", "on_first", "read_batches", "replicate", "split_batch"]

T = TypeVar("T")


def _sharding(*axes: str | None) -> NamedSharding:
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    return NamedSharding(Mesh(np.array(devices), ("maps",), (AxisType.Auto,)), PartitionSpec(*axes))


def replicate(tree: T) -> T:
    """Put host values, equal in all processes, on every device."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(_sharding(), np.array(x)), tree)


def fetch(tree: T) -> T:
    """This process's NumPy copy of replicated values."""
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)), tree)


def read_batches(maps: Maps, params: np.ndarray, batches: Iterable[np.ndarray]) -> Generator[Any, None, None]:
    """Yield ``(maps[rows], params[rows])`` on the devices. Each process reads only what its own devices hold.

    The last axis of ``rows`` is split, and padded to a multiple of the devices; :func:`split_batch` cuts it.
    """

    def own(rows: np.ndarray) -> np.ndarray:
        share = -(-rows.shape[-1] // jax.device_count())
        owners = np.repeat([device.process_index for device in _sharding().mesh.devices], share)
        return np.take(rows, np.flatnonzero(owners == jax.process_index()), axis=-1, mode="clip")

    for rows, values in prefetch_maps(maps, map(own, batches)):
        sharding = _sharding(*[None] * (rows.ndim - 1), "maps")
        yield tuple(jax.make_array_from_process_local_data(sharding, x) for x in (values, params[rows]))


def split_batch(batch: T, size: int) -> T:
    """Inside ``jit``: the first ``size`` rows, shared among the devices as evenly as they can be."""
    batch = jax.tree.map(lambda x: x[:size], batch)
    return jax.lax.with_sharding_constraint(batch, _sharding("maps")) if jax.device_count() > 1 else batch


def greatest(values: list[float]) -> list[float]:
    """The largest of each value over the processes, so that all make one decision."""
    if jax.process_count() == 1:
        return values
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(0).tolist()


def on_first(function: Callable[[], T]) -> T:
    """Call ``function`` in process 0 alone; every process gets its result, or raises its error."""
    if jax.process_count() == 1:
        return function()
    message = b""
    if jax.process_index() == 0:
        try:
            message = pickle.dumps((function(), None))
        except Exception as error:
            message = pickle.dumps((None, error))
    # The pickle only travels between the processes of one job; it is never stored.
    words = int(multihost_utils.broadcast_one_to_all(np.int32(-(-len(message) // 4))))
    received = multihost_utils.broadcast_one_to_all(np.frombuffer(message.ljust(4 * words, b"\0"), np.int32))
    result, failure = pickle.loads(np.asarray(received).tobytes())
    if failure is not None:
        raise failure
    return result
