"""A layer that turns Gaussian noise into voids, filaments and nodes: the adhesion model in a plane.

Matter that slides down a potential ψ and sticks where it meets obeys Burgers' equation, which the Hopf-Cole
transform solves. With F = s² log(G_s * exp(ψ / s²)) for a Gaussian G_s, the density is det(1 + ∇∇F). So a
cosmic web costs two small matrix products, and is smooth, periodic and differentiable.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

__all__ = ["GRID", "KNOTS", "adhesion_density", "potentials"]

# The potential has this many cells a side for any size of map, and its spectrum is free at each octave.
GRID, KNOTS = 64, 6
# The largest exponent for which float32 holds every term of the blur.
_EXPONENT = 65.0
# Weights on three neighbouring pixels; the last two give derivatives.
_SAME, _SMOOTH, _FIRST, _SECOND = (0, 1, 0), (0.25, 0.5, 0.25), (-0.5, 0, 0.5), (1, -2, 1)


def potentials(noise: jax.Array, amplitudes: jax.Array, angles: jax.Array) -> jax.Array:
    """``(batch, layers, GRID, GRID)`` potentials in cells², from white noise of that shape.

    Args:
        amplitudes: ``(batch, layers, KNOTS)`` logarithms, relative to a spectrum that makes a plausible web.
        angles: ``(layers - 1, KNOTS)``; the sine is each further layer's correlation with the first.
    """
    k = np.hypot(np.fft.fftfreq(GRID, 1 / GRID)[:, None], np.arange(GRID // 2 + 1)[None])
    octaves = np.log2(np.maximum(k, 1))
    hats = np.array([np.interp(octaves, np.arange(KNOTS), row) for row in np.eye(KNOTS)], np.float32)
    density = 15.5 * np.maximum(k, 1.6) ** -0.75 * np.exp(-((k / 25) ** 2))
    start = (density * (k > 0) / (np.maximum(k, 1.5) * 2 * np.pi / GRID) ** 2).astype(np.float32)

    modes, angles = jnp.fft.rfft2(noise), jnp.tensordot(angles, hats, 1, precision="highest")[None]
    first = modes[:, :1]
    modes = jnp.concatenate([first, first * jnp.sin(angles) + modes[:, 1:] * jnp.cos(angles)], 1)
    gains = jnp.exp(jnp.tensordot(amplitudes, hats, 1, precision="highest"))
    return jnp.fft.irfft2(modes * (start[None, None] * gains))


def _weigh(x: jax.Array, weights: np.ndarray) -> Any:
    size = x.shape[-1] - 2
    return sum(float(w) * x[..., i : i + size, j : j + size] for (i, j), w in np.ndenumerate(weights) if w)


def _stencil(x: jax.Array, weights: np.ndarray) -> jax.Array:
    """Correlate the last two axes with 3 x 3 ``weights``. The gradient pads once, not for each weight."""

    def gradient(slope: jax.Array) -> jax.Array:
        padded = jax.lax.optimization_barrier(jnp.pad(slope, ((0, 0), (0, 0), (2, 2), (2, 2))))
        return _weigh(padded, weights[::-1, ::-1])

    apply = jax.custom_jvp(lambda x: _weigh(jax.lax.optimization_barrier(x), weights))
    apply.defjvps(lambda dx, y, _: jax.linear_transpose(gradient, y)(dx)[0])
    return apply(x)


def adhesion_density(potential: jax.Array, thickness: np.ndarray, size: int) -> jax.Array:
    """The positive ``(batch, layers, size, size)`` density in units of its mean.

    Args:
        potential: ``(batch, layers, GRID, GRID)`` in cells².
        thickness: ``(layers,)`` s in cells, at least 1; smaller values give thinner filaments.
    """
    pixel = GRID / size
    centres = (np.arange(-2, size + 2) + 0.5) * pixel - 0.5
    distance = (np.subtract.outer(centres, np.arange(GRID), dtype=np.float32) + GRID / 2) % GRID - GRID / 2
    variance = np.square(thickness, dtype=np.float32)[:, None, None]
    blur = np.exp(-(distance[None] ** 2) / 2 / variance)
    weights = jnp.exp(_EXPONENT * jnp.tanh(potential / variance[None] / _EXPONENT))
    blurred = jnp.einsum("kij,bkjl,kml->bkim", blur, weights, blur, precision="highest")
    flow = variance[None] / pixel**2 * jnp.log(blurred)
    # Differences are accurate only across filaments that are about a pixel wide.
    flow = _stencil(flow, np.outer(_SMOOTH, _SMOOTH))
    rows, columns = (1 + _stencil(flow, np.outer(*pair)) for pair in ((_SECOND, _SAME), (_SAME, _SECOND)))
    shear = _stencil(flow, np.outer(_FIRST, _FIRST))
    density = rows * columns - shear**2
    # Beside a diagonal filament the determinant can still come out slightly negative.
    return (density + jnp.sqrt(density**2 + 1e-3)) / 2 + 0.02
