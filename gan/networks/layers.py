"""Layers that respect the periodic edges of a map, and the reshaping between sizes."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

__all__ = [
    "PeriodicConv",
    "average_blocks",
    "correlate",
    "fold_blocks",
    "periodic_conv",
    "unfold_blocks",
    "upsample",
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
    flat = (jnp.arange(batch, dtype=jnp.int32)[:, None] * size**2 + index.reshape(1, -1)).ravel()
    pixels = x.reshape(-1, channels).at[flat].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return pixels.reshape(batch, *index.shape, channels)


def wrap(x: jax.Array, before: int = 1, after: int = 1) -> jax.Array:
    """Extend ``(batch, size, size, channels)`` periodically on every side."""
    index = np.arange(-before, x.shape[1] + after)
    return jax.lax.platform_dependent(
        x,
        cpu=lambda x: _take_pixels(x, index[:, None], index[None, :]),
        default=lambda x: jnp.pad(x, ((0, 0), (before, after), (before, after), (0, 0)), mode="wrap"),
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


def periodic_conv(x: jax.Array, kernel: jax.Array, stride: int = 1, *, in_loop: bool = False) -> jax.Array:
    """Correlate ``(batch, size, size, in)`` with ``(width, width, in, out)``, wrapping at the edges.

    The result has ``ceil(size / stride)`` pixels a side. Inside a compiled loop on a CPU, XLA's gradient of a
    convolution is twenty times slower: there ``in_loop`` makes it a matrix product over patches.
    """
    x = jnp.asarray(x)
    windows = _windows(x.shape[1], len(kernel), stride)

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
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


def upsample(x: jax.Array, kernel: jax.Array, taps: np.ndarray, pad: Callable = wrap) -> jax.Array:
    """Double the size and convolve, as one 2 x 2 convolution at the small size.

    Args:
        taps: ``(2, 2, width)``: for each of the two fine pixels between two coarse ones, how much of each
            coarse pixel lies under each entry of the kernel.
        pad: Adds one pixel on every side.
    """
    taps = taps.astype(kernel.dtype)
    phases = jnp.einsum("pia,qjb,abcd->ijcpqd", taps, taps, kernel, precision="highest")
    return unfold_blocks(correlate(pad(x), phases.reshape(2, 2, x.shape[-1], -1)))[:, 1:-1, 1:-1]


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
