"""Layers that respect the periodic edges of a map."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

__all__ = ["PeriodicConv", "periodic_conv"]


def _windows(size: int, width: int, stride: int) -> np.ndarray:
    """``(outputs, width)``: the pixels under the kernel along one axis, centred and not yet wrapped."""
    windows = np.add.outer(np.arange(0, size, stride), np.arange(width))
    return windows - max(windows.max() + 1 - size, 0) // 2


def _convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    windows = _windows(x.shape[1], len(kernel), stride)
    margins = (-windows.min(), max(windows.max() + 1 - x.shape[1], 0))
    padded = jnp.pad(x, ((0, 0), margins, margins, (0, 0)), mode="wrap")
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(padded, kernel, (stride, stride), "VALID", dimension_numbers=layout)


def _multiply_patches(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    batch, size, _, channels = x.shape
    windows = jnp.asarray(_windows(size, len(kernel), stride) % size, jnp.int32)
    index = (windows[:, None, :, None] * size + windows[None, :, None, :]).ravel()
    index = (jnp.arange(batch, dtype=jnp.int32)[:, None] * size**2 + index[None, :]).ravel()
    patches = x.reshape(-1, channels).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    matrix = kernel.reshape(-1, kernel.shape[-1])
    return (patches.reshape(-1, len(matrix)) @ matrix).reshape(batch, len(windows), len(windows), -1)


def periodic_conv(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    """Correlate ``(batch, size, size, in)`` with ``(width, width, in, out)``, wrapping at the edges.

    The result has ``ceil(size / stride)`` pixels a side. On a CPU it is a matrix product over patches:
    inside a compiled loop there, XLA's gradient of a convolution is twenty times slower.
    """
    return jax.lax.platform_dependent(
        jnp.asarray(x),
        jnp.asarray(kernel, x.dtype),
        cpu=functools.partial(_multiply_patches, stride=stride),
        default=functools.partial(_convolve, stride=stride),
    )


class PeriodicConv(nn.Module):
    """:func:`periodic_conv` with a learned kernel and bias."""

    features: int
    width: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.width, self.width, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        return periodic_conv(x, kernel, self.stride) + bias.astype(x.dtype).reshape(1, 1, 1, -1)
