"""Moving the pixels of periodic maps: gathering, padding, and the reshaping between sizes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

__all__ = [
    "average_blocks",
    "fold_blocks",
    "gathers_fast",
    "interpolate",
    "mix_channels",
    "take_pixels",
    "unfold_blocks",
    "wrap",
]


def take_pixels(x: jax.Array, rows: np.ndarray, columns: np.ndarray) -> jax.Array:
    """Gather wrapped pixels. A CPU copies each one's channels at once, which it does not in a pad."""
    batch, size, _, channels = x.shape
    index = jnp.asarray(rows % size, jnp.int32) * size + jnp.asarray(columns % size, jnp.int32)
    if jax.device_count() > 1:
        # With an index for each map, the compiler sees that a device needs only its own maps.
        each = jnp.broadcast_to(index.reshape(1, -1, 1), (batch, index.size, 1))
        pixels = jnp.take_along_axis(x.reshape(batch, -1, channels), each, 1, mode="promise_in_bounds")
    else:
        flat = (jnp.arange(batch, dtype=jnp.int32)[:, None] * size**2 + index.reshape(1, -1)).ravel()
        pixels = x.reshape(-1, channels).at[flat].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return pixels.reshape(batch, *index.shape, channels)


def gathers_fast(x: jax.Array) -> bool:
    """A gather absorbs the work that leads up to it, and vectorises that only over groups of 16 channels."""
    return x.shape[-1] % 16 == 0


def wrap(x: jax.Array, before: int = 1, after: int = 1) -> jax.Array:
    """Extend ``(batch, size, size, channels)`` periodically on every side."""
    index = np.arange(-before, x.shape[1] + after)

    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, 0), (before, after), (before, after), (0, 0)), mode="wrap")

    if not gathers_fast(x):
        return pad(x)
    return jax.lax.platform_dependent(
        x, cpu=lambda x: take_pixels(x, index[:, None], index[None, :]), default=pad
    )


def mix_channels(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """``x @ matrix``. A CPU is slow at sums of under four terms, so those are done four pixels at a time."""
    shape = (*x.shape[:-1], matrix.shape[1])
    if len(matrix) < 4 and x.ndim == 4 and x.shape[2] % 4 == 0:
        matrix = jnp.kron(jnp.eye(4, dtype=matrix.dtype), matrix)
    return (x.reshape(-1, len(matrix)) @ matrix).reshape(shape)


def fold_blocks(x: jax.Array, factor: int = 2) -> jax.Array:
    """Move each square block of pixels into the channels of one."""
    batch, size = len(x), x.shape[1] // factor
    return x.reshape(batch, size, factor, size, factor, -1).swapaxes(2, 3).reshape(batch, size, size, -1)


def unfold_blocks(x: jax.Array, factor: int = 2) -> jax.Array:
    """Invert :func:`fold_blocks`."""
    batch, size = x.shape[:2]
    blocks = x.reshape(batch, size, size, factor, factor, -1)
    return blocks.swapaxes(2, 3).reshape(batch, size * factor, size * factor, -1)


def average_blocks(x: jax.Array, size: int) -> jax.Array:
    """Average ``(batch, n, n, channels)`` down to ``size`` pixels a side."""
    factor = x.shape[1] // size
    return x.reshape(len(x), size, factor, size, factor, -1).mean((2, 4))


@jax.custom_jvp
def interpolate(x: jax.Array) -> jax.Array:
    """Double the size of ``(batch, size, size, channels)`` bilinearly, wrapping at the edges."""
    (batch, size, _, channels), padded = x.shape, wrap(x)
    shares = np.array([[0.25, 0], [0.75, 0.75], [0, 0.25]], x.dtype)
    blocks = sum(
        padded[:, i : i + size, None, j : j + size, None]
        * np.outer(shares[i], shares[j]).reshape(1, 1, 2, 1, 2, 1)
        for i, j in np.ndindex(3, 3)
    )
    return jnp.reshape(blocks, (batch, 2 * size, 2 * size, channels))


@interpolate.defjvp
def _interpolate_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Written so that each pixel's gradient is gathered from the 16 that it feeds, in one pass."""
    y, shares = interpolate(*primals), (0.25, 0.75, 0.75, 0.25)
    first = np.arange(-1, y.shape[1] - 1, 2)

    def collect(y: jax.Array) -> Any:
        return sum(
            shares[i] * shares[j] * take_pixels(y, first[:, None] + i, first[None] + j)
            for i, j in np.ndindex(4, 4)
        )

    return y, jax.linear_transpose(collect, y)(*tangents)[0]
