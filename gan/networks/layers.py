"""Layers that respect the periodic edges of a map, and the reshaping between sizes."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

__all__ = [
    "PeriodicConv",
    "average_blocks",
    "correlate",
    "fold_blocks",
    "interpolate",
    "mix_channels",
    "periodic_conv",
    "unfold_blocks",
    "wrap",
]

_LAYOUT = ("NHWC", "HWIO", "NHWC")


def _windows(size: int, width: int, stride: int) -> np.ndarray:
    """``(outputs, width)``: the pixels under the kernel along one axis, centred and not yet wrapped."""
    windows = np.add.outer(np.arange(0, size, stride), np.arange(width))
    return windows - max(windows.max() + 1 - size, 0) // 2


def _take_pixels(x: jax.Array, rows: np.ndarray, columns: np.ndarray) -> jax.Array:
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


def wrap(x: jax.Array, before: int = 1, after: int = 1) -> jax.Array:
    """Extend ``(batch, size, size, channels)`` periodically on every side."""
    index = np.arange(-before, x.shape[1] + after)

    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x, ((0, 0), (before, after), (before, after), (0, 0)), mode="wrap")

    # A gather absorbs the work that leads up to it, and vectorises that only over whole groups of channels.
    if x.shape[-1] % 16:
        return pad(x)
    return jax.lax.platform_dependent(
        x, cpu=lambda x: _take_pixels(x, index[:, None], index[None, :]), default=pad
    )


def correlate(padded: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """The correlation wherever the whole kernel fits."""

    def convolve(x: jax.Array, kernel: jax.Array, extra: int) -> jax.Array:
        margins = (0, extra * stride), (0, 0)
        y = jax.lax.conv_general_dilated(x, kernel, (stride, stride), margins, dimension_numbers=_LAYOUT)
        return y[:, : y.shape[1] - extra]

    # On a CPU, XLA's fast kernel serves only padded convolutions; a row to throw away gains up to 5x.
    cpu, default = (functools.partial(convolve, extra=extra) for extra in (1, 0))
    return jax.lax.platform_dependent(padded, kernel.astype(padded.dtype), cpu=cpu, default=default)


def _correlate_pairs(padded: jax.Array, kernel: jax.Array) -> jax.Array:
    """:func:`correlate` with two pixels as one: XLA's fast CPU kernel needs more than 16 channels."""
    width, _, channels, features = kernel.shape
    if not 8 < max(channels, features) <= 16 or padded.shape[2] % 2 or width != 3:
        return correlate(padded, kernel)

    def paired(x: jax.Array, kernel: jax.Array) -> jax.Array:
        both = jnp.concatenate([jnp.pad(kernel, ((0, 0), (i, 1 - i), (0, 0), (0, 0))) for i in range(2)], -1)
        y = correlate(x.reshape(*x.shape[:2], -1, 2 * channels), both.reshape(3, 2, 2 * channels, -1))
        return y.reshape(*y.shape[:2], -1, features)

    return jax.lax.platform_dependent(padded, kernel, cpu=paired, default=correlate)


@jax.custom_jvp
def _same_size_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _correlate_pairs(wrap(x, (len(kernel) - 1) // 2, len(kernel) // 2), kernel)


@_same_size_conv.defjvp
def _same_size_conv_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Written so that the gradient in ``x`` is a periodic convolution too, which a CPU does 2.5x faster."""
    (x, kernel), (dx, dkernel) = primals, tangents
    before, after = (len(kernel) - 1) // 2, len(kernel) // 2
    y, mirrored = _same_size_conv(x, kernel), kernel[::-1, ::-1].swapaxes(2, 3)
    (dy,) = jax.linear_transpose(lambda y: _correlate_pairs(wrap(y, after, before), mirrored), y)(dx)
    return y, dy + correlate(wrap(x, before, after), dkernel)


def periodic_conv(x: jax.Array, kernel: jax.Array, stride: int = 1, *, in_loop: bool = False) -> jax.Array:
    """Correlate ``(batch, size, size, in)`` with ``(width, width, in, out)``, wrapping at the edges.

    The result has ``ceil(size / stride)`` pixels a side. Inside a compiled loop on a CPU, XLA's gradient of a
    convolution is twenty times slower: there ``in_loop`` makes it a matrix product over patches.
    """
    x = jnp.asarray(x)
    windows = _windows(x.shape[1], len(kernel), stride)

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        if stride == 1:
            return _same_size_conv(x, kernel)
        return correlate(wrap(x, -windows.min(), max(windows.max() + 1 - x.shape[1], 0)), kernel, stride)

    def multiply(x: jax.Array, kernel: jax.Array) -> jax.Array:
        patches = _take_pixels(x, windows[:, None, :, None], windows[None, :, None, :])
        matrix = kernel.reshape(-1, kernel.shape[-1])
        return (patches.reshape(-1, len(matrix)) @ matrix).reshape(*patches.shape[:3], -1)

    kernel = jnp.asarray(kernel, x.dtype)
    return (
        jax.lax.platform_dependent(x, kernel, cpu=multiply, default=convolve)
        if in_loop
        else convolve(x, kernel)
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
            shares[i] * shares[j] * _take_pixels(y, first[:, None] + i, first[None] + j)
            for i, j in np.ndindex(4, 4)
        )

    return y, jax.linear_transpose(collect, y)(*tangents)[0]


class PeriodicConv(nn.Module):
    """:func:`periodic_conv` with a learned kernel and bias, for training inside a compiled loop."""

    features: int
    width: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.width, self.width, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        return periodic_conv(x, kernel, self.stride, in_loop=True) + bias.astype(x.dtype).reshape(1, 1, 1, -1)
