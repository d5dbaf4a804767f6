"""The covariance of the signal and of the paired noise, as tinygp objects."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tinygp

from cluster_infer.parameters import Prior, to_unit

__all__ = ["ProfileKernel", "emulator_inputs", "find_pairs", "noise_decay", "paired_noise"]

# One unit of the mass input spans the decades around this mass that hold most clusters and groups.
_PIVOT_MASS, _MASS_UNIT = 14.0, 2.0
# Below 1, so that a halo listed twice leaves the noise invertible.
_MAX_CORRELATION = 0.999
_UNCORRELATED = 1e-3  # Well above what float32 rounding leaves between haloes that are not a pair.


def emulator_inputs(prior: Prior, theta: Any, log_mass: Any) -> Any:
    """``(n, parameters + 1)``: the unit cube centred on zero, then the scaled mass."""
    unit = to_unit(prior, theta)
    xp = jnp if isinstance(unit, jax.Array) else np
    return xp.concatenate([unit - 0.5, (log_mass[:, None] - _PIVOT_MASS) / _MASS_UNIT], axis=1)


class ProfileKernel(tinygp.kernels.Kernel):
    """A squared exponential of bent inputs, plus a straight line in mass (the last input).

    k(x, x') = amplitude · exp(-|φ(x) - φ(x')|² / 2) + trend · (1 + m m'), where
    φ(x) = rate · (exp(bend · x) - 1) / bend to third order, which rises for any bend.

    Attributes:
        amplitude: Variance of the smooth part.
        rate: ``(inputs,)`` inverse length scales.
        bend: ``(inputs,)``; positive where the output changes faster at the top of the input's range.
        trend: Variance of the line's offset and slope.
    """

    amplitude: Any
    rate: Any
    bend: Any
    trend: Any

    def features(self, x: jax.Array) -> jax.Array:
        """φ of one point."""
        bent = self.bend * x
        return self.rate * x * (1 + bent / 2 + bent**2 / 6)

    def evaluate(self, X1: jax.Array, X2: jax.Array) -> jax.Array:
        offset = self.features(X1) - self.features(X2)
        return self.amplitude * jnp.exp(-0.5 * jnp.sum(offset**2)) + self.trend * (1 + X1[-1] * X2[-1])

    def smooth(self, X1: jax.Array, X2: jax.Array) -> jax.Array:
        """The ``(n1, n2)`` squared exponential of unit amplitude; its exponent is one matrix product."""
        a, b = jax.vmap(self.features)(X1), jax.vmap(self.features)(X2)
        half_a, half_b = (-0.5 * jnp.sum(x**2, axis=1, keepdims=True) for x in (a, b))
        left = jnp.concatenate([a, half_a, jnp.ones_like(half_a)], axis=1)
        right = jnp.concatenate([b, jnp.ones_like(half_b), half_b], axis=1)
        return jnp.exp(jnp.matmul(left, right.T, precision="highest"))

    def matrix(self, X1: jax.Array, X2: jax.Array) -> jax.Array:
        """``self(X1, X2)``, fast."""
        return self.amplitude * self.smooth(X1, X2) + self.trend * (1 + X1[:, -1:] * X2[None, :, -1])


def find_pairs(seeds: np.ndarray) -> np.ndarray:
    """``(pairs, 2)`` rows that share a seed."""
    return np.argwhere(np.triu(seeds[:, None] == seeds[None, :], k=1))


def paired_noise(inputs: jax.Array, pairs: jax.Array, std: jax.Array, decay: jax.Array) -> tinygp.noise.Dense:
    """CARPoolGP's noise (Lee et al. 2024): a pair's correlation is exp(-Σ decay · |x - x'|).

    Args:
        inputs: ``(n, inputs)``.
        pairs: From :func:`find_pairs`.
        std: ``(n,)`` noise of each halo.
        decay: ``(inputs,)``.
    """
    first, second = pairs.T
    distance = jnp.sum(jnp.abs(inputs[first] - inputs[second]) * decay[None, :], axis=1)
    shared = _MAX_CORRELATION * jnp.exp(-distance) * std[first] * std[second]
    diagonal = jnp.arange(len(std), dtype=pairs.dtype)
    entries = jnp.concatenate([diagonal, first, second]), jnp.concatenate([diagonal, second, first])
    matrix = jnp.zeros(std.shape * 2, std.dtype).at[entries]
    return tinygp.noise.Dense(matrix.add(jnp.concatenate([std**2, shared, shared]), mode="promise_in_bounds"))


def noise_decay(inputs: np.ndarray, noise: np.ndarray) -> float:
    """The ``decay``, equal for all inputs, that gave an ``(n, n)`` matrix of :func:`paired_noise`."""
    std = np.sqrt(np.diag(noise))
    correlation = np.triu(noise / np.outer(std, std), k=1)
    first, second = np.nonzero(correlation > _UNCORRELATED)
    distance = np.abs(inputs[first] - inputs[second]).sum()
    if not distance:
        return 1 / _UNCORRELATED**2
    return float(max(-np.log(correlation[first, second] / _MAX_CORRELATION).sum() / distance, 0))
