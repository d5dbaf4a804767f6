"""The periodic convolution: plain on an accelerator, and laid out for XLA's fast kernels on a CPU."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from gan.networks.layers import fold_blocks, gathers_fast, take_pixels, wrap

__all__ = ["PeriodicConv", "periodic_conv", "zero_padded_conv"]

_LAYOUT = ("NHWC", "HWIO", "NHWC")
# A CPU's cores share maps of this size or more. That takes bands, unless in times out channels is wide.
_LARGE, _BANDS, _WIDE = 64, 8, 2**13


def _windows(size: int, width: int, stride: int) -> np.ndarray:
    """``(outputs, width)``: the pixels under the kernel along one axis, centred and not yet wrapped."""
    windows = np.add.outer(np.arange(0, size, stride), np.arange(width))
    return windows - max(windows.max() + 1 - size, 0) // 2


def _correlate(padded: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """The correlation wherever the whole kernel fits."""

    def convolve(x: jax.Array, kernel: jax.Array, extra: int) -> jax.Array:
        margins = (0, extra * stride), (0, 0)
        y = jax.lax.conv_general_dilated(x, kernel, (stride, stride), margins, dimension_numbers=_LAYOUT)
        return y[:, : y.shape[1] - extra]

    # On a CPU, XLA's fast kernel serves only padded convolutions; a row to throw away gains up to 5x.
    cpu, default = (functools.partial(convolve, extra=extra) for extra in (1, 0))
    return jax.lax.platform_dependent(padded, kernel.astype(padded.dtype), cpu=cpu, default=default)


def _correlate_bands(x: jax.Array, kernel: jax.Array, before: int) -> jax.Array:
    """For a CPU, whose cores share only long rows: each map is cut into bands, which lie side by side."""
    (batch, size, _, channels), (width, _, _, features) = x.shape, kernel.shape
    # A map or two are being sampled, with a thread for each such batch.
    bands = _BANDS if batch > 2 and size >= _LARGE and channels * features < _WIDE else 1
    after = width - 1 - before
    height = -(-size // bands)
    row, band, column = np.ogrid[-before : height + after, :bands, -before : size + after]
    strip = take_pixels(x, row + band * height, column).reshape(batch, len(row), -1, channels)
    # The fast kernel needs more than 16 channels, so two pixels pass as one.
    if 8 < max(channels, features) <= 16 and size % 2 == 0 and width == 3:
        both = jnp.concatenate([jnp.pad(kernel, ((0, 0), (i, 1 - i), (0, 0), (0, 0))) for i in range(2)], -1)
        strip, kernel = strip.reshape(batch, len(row), -1, 2 * channels), both.reshape(3, 2, 2 * channels, -1)
    margins = (0, 0), (0, kernel.shape[1] - 1)
    y = jax.lax.conv_general_dilated(strip, kernel, (1, 1), margins, dimension_numbers=_LAYOUT)
    y = y.reshape(batch, height, bands, -1, features)[:, :, :, :size]
    return y.swapaxes(1, 2).reshape(batch, -1, size, features)[:, :size]


def _correlate_wrapped(x: jax.Array, kernel: jax.Array, before: int) -> jax.Array:
    """With ``before`` pixels of the kernel above and to the left of each output."""

    def plain(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return _correlate(wrap(x, before, len(kernel) - 1 - before), kernel)

    cpu = functools.partial(_correlate_bands, before=before) if gathers_fast(x) else plain
    return jax.lax.platform_dependent(x, kernel, cpu=cpu, default=plain)


def _kernel_gradient(x: jax.Array, slope: jax.Array, width: int) -> jax.Array:
    """One matrix product for each map: of ``x`` shifted along its rows with ``slope`` shifted across them."""
    batch, size, _, channels = x.shape
    row, column, shift = np.ogrid[:size, :size, -((width - 1) // 2) : width // 2 + 1]
    along, across = take_pixels(x, row, column + shift), take_pixels(slope, row - shift, column)
    products = jnp.einsum("bpi,bpj->bij", *(part.reshape(batch, size**2, -1) for part in (along, across)))
    return products.sum(0).reshape(width, channels, width, -1).transpose(2, 0, 1, 3)


@jax.custom_jvp
def _same_size_conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _correlate_wrapped(x, kernel, (len(kernel) - 1) // 2)


@_same_size_conv.defjvp
def _same_size_conv_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Written as the transposes of the two gradients, in forms that a CPU does two or three times faster."""
    (x, kernel), (dx, dkernel) = primals, tangents
    y, mirrored, width = _same_size_conv(x, kernel), kernel[::-1, ::-1].swapaxes(2, 3), len(kernel)

    def plain(x: jax.Array, dkernel: jax.Array) -> jax.Array:
        return _correlate(wrap(x, (width - 1) // 2, width // 2), dkernel)

    def products(x: jax.Array, dkernel: jax.Array) -> jax.Array:
        return jax.linear_transpose(lambda y: _kernel_gradient(x, y, width), y)(dkernel)[0]

    (dy,) = jax.linear_transpose(lambda y: _correlate_wrapped(y, mirrored, width // 2), y)(dx)
    cpu = products if x.shape[1] >= _LARGE and gathers_fast(x) else plain
    return y, dy + jax.lax.platform_dependent(x, dkernel, cpu=cpu, default=plain)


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
        return _correlate(wrap(x, -windows.min(), max(windows.max() + 1 - x.shape[1], 0)), kernel, stride)

    def multiply(x: jax.Array, kernel: jax.Array) -> jax.Array:
        patches = take_pixels(x, windows[:, None, :, None], windows[None, :, None, :])
        matrix = kernel.reshape(-1, kernel.shape[-1])
        return (patches.reshape(-1, len(matrix)) @ matrix).reshape(*patches.shape[:3], -1)

    kernel = jnp.asarray(kernel, x.dtype)
    return (
        jax.lax.platform_dependent(x, kernel, cpu=multiply, default=convolve)
        if in_loop
        else convolve(x, kernel)
    )


def zero_padded_conv(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """With a border of one zero: a 3 x 3 kernel, or a 4 x 4 one at stride 2."""

    def plain(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, [(1, 1)] * 2, dimension_numbers=_LAYOUT)

    def periodic(x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Zeros on the seam cut a periodic map open."""
        x = jnp.pad(x, ((0, 0), (stride - 1, 1), (stride - 1, 1), (0, 0)))
        if stride == 2:
            folded = fold_blocks(jnp.moveaxis(kernel, -1, 0))
            x, kernel = fold_blocks(x), jnp.moveaxis(folded, 0, -1)
        return _same_size_conv(x, kernel)[:, :-1, :-1]

    cpu = periodic if x.shape[1] >= stride * _LARGE and gathers_fast(x) else plain
    return jax.lax.platform_dependent(x, kernel, cpu=cpu, default=plain)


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
