"""Standardised logarithms of the fields: what the networks see, and the way back."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gan.maps.dataset import Maps, iterate_maps, spread_maps

__all__ = ["Scaling", "fit_scaling", "log_maps", "scale_maps", "unscale_maps"]

_FIT_BYTES = 2**30
# The range of log10 in which float32 neither flushes to zero nor overflows.
_LOWEST, _HIGHEST = -37.0, 38.0
# How far below the smallest positive training value zeros are put, in dex. A field that has no zeros gets a
# distant floor, so that a generator's low tail stays positive.
_GAP_WITH_ZEROS, _GAP_WITHOUT = 1.0, 8.0
_ZERO_WIDTH = 0.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Scaling:
    """The map from x to ``(max(log10 x, floor) - mean) / std``; each array is ``(fields,)``, in dex."""

    floor: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    fields: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def fit_scaling(train: Maps) -> Scaling:
    """Measure each field on the training split, or on 1 GB of maps spread evenly through it."""
    if not len(train):
        raise ValueError("there are no maps to fit a scaling to")
    fields, pixels = len(train.fields), 0
    smallest, (positive, total, squares) = np.full(fields, np.inf), np.zeros((3, fields))
    for batch in iterate_maps(spread_maps(train, _FIT_BYTES)):
        pixels += batch.size // fields
        for channel in range(fields):
            values = batch[..., channel].ravel()
            logs = np.log10(values[values > 10**_LOWEST]).astype(float)
            smallest[channel] = logs.min(initial=smallest[channel])
            positive[channel] += logs.size
            total[channel] += logs.sum()
            squares[channel] += logs @ logs
    if not positive.all():
        raise ValueError(f"{train.fields[positive.argmin()]} is zero in every training map")
    zeros = pixels - positive
    floor = np.maximum(smallest - np.where(zeros > 0, _GAP_WITH_ZEROS, _GAP_WITHOUT), _LOWEST)
    mean = (total + zeros * floor) / pixels
    variance = (squares + zeros * floor**2) / pixels - mean**2
    std = np.sqrt(np.where(variance > 1e-10, variance, 1))
    return Scaling(floor.astype(np.float32), mean.astype(np.float32), std.astype(np.float32), train.fields)


def _like(scaling: Scaling, x: jax.Array) -> Scaling:
    if x.shape[-1:] != (len(scaling.fields),):
        raise ValueError(f"the last axis must hold the fields {scaling.fields}, got shape {x.shape}")
    return jax.tree.map(lambda values: jax.lax.broadcast_to_rank(values, x.ndim), scaling)


@jax.jit
def log_maps(scaling: Scaling, x: ArrayLike) -> jax.Array:
    """log10 of linear ``(..., fields)`` values, with zeros at the floor; NaN for a negative value."""
    x = jnp.asarray(x)
    return jnp.where(x < 0, jnp.nan, jnp.log10(jnp.maximum(x, 10 ** _like(scaling, x).floor)))


@jax.jit
def scale_maps(scaling: Scaling, x: ArrayLike) -> jax.Array:
    """Linear ``(..., fields)`` values to mean 0 and variance 1 in the logarithm. Peaks are never clipped."""
    logs = log_maps(scaling, x)
    scaling = _like(scaling, logs)
    return (logs - scaling.mean) / scaling.std


@jax.jit
def unscale_maps(scaling: Scaling, scaled: ArrayLike) -> jax.Array:
    """Invert :func:`scale_maps`. Within half a dex of the floor it gives exactly 0; it never overflows."""
    scaled = jnp.asarray(scaled)
    scaling = _like(scaling, scaled)
    logs = jnp.minimum(scaled * scaling.std + scaling.mean, _HIGHEST)
    return jnp.where(logs < scaling.floor + _ZERO_WIDTH, 0, jnp.exp(logs * jnp.log(10.0)))
