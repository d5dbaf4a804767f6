"""One variant's view of the data: its bins, its noise, its own whitening and a linear first answer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cluster_infer.inference.mlp import PRIOR_STD
from cluster_infer.studies.variants import Plan

__all__ = ["View", "view_data"]

_RIDGES = np.geomspace(1e-6, 1, 7, dtype="f4")
_SOFTENING = 1e-4  # Variance, of standardised bins, below which a direction is no longer amplified.
_GAIN = 0.3


class View(NamedTuple):
    """What a variant's network starts from.

    Attributes:
        features: ``(rows, parameters + width)`` the ridge regression's answer, then the whitened bins.
        spread: ``(parameters,)`` that answer's validation error, in standard deviations of the prior.
    """

    features: Any
    spread: Any


def _observe(key: jax.Array, logs: jax.Array, plan: Plan) -> jax.Array:
    """The variant's columns. A bin that it masks is never read, except to be replaced in the padding."""
    values = logs.at[:, plan.columns].get(mode="clip")
    if plan.noise is not None:
        key = jax.random.fold_in(key, plan.seed)
        # A key for each bin keeps its noise the same whatever the padding.
        normals = jax.vmap(
            lambda column: jax.random.normal(jax.random.fold_in(key, column), (len(logs),), "f4"), out_axes=1
        )
        values += jnp.log10(jnp.abs(1 + plan.noise * normals(plan.columns)) + 1e-4)
    return jnp.where(plan.columns[None, :] >= 0, values, 0)


def view_data(
    key: jax.Array, logs: jax.Array, unit: jax.Array, plan: Plan, train: slice, validation: slice
) -> View:
    """Scale all rows by the variant's training rows; the validation rows choose the ridge."""
    values = _observe(key, logs, plan)
    values -= values[:1]  # Makes a constant bin exactly zero, and keeps digits in the sums.
    weights = ((jnp.arange(train.stop) < plan.size) / plan.size).astype("f4")
    with jax.default_matmul_precision("highest"):
        values -= (weights @ values[train])[None, :]
        weighted = values[train] * weights[:, None]
        centre = weights @ unit[train]
        covariance, response = weighted.T @ values[train], weighted.T @ (unit[train] - centre[None, :])
        variance = jnp.diag(covariance)
        scale = jnp.where(variance > 1e-12, jax.lax.rsqrt(variance + 1e-30), 0)
        levels, axes = jnp.linalg.eigh(covariance * jnp.outer(scale, scale))
        levels, scaled = jnp.maximum(levels, 0), scale[:, None] * axes
        damped = scaled[None] / (levels[None, None, :] + _RIDGES[:, None, None])
        slopes = damped @ (scaled.T @ response)[None]
        misses = values[validation][None] @ slopes - (unit[validation] - centre[None, :])[None]
        errors = jnp.mean(misses**2, axis=1)
        best = jnp.argmin(jnp.log(errors + 1e-30).sum(1))
        gains = jax.lax.rsqrt(levels + _SOFTENING + jnp.asarray(_RIDGES)[best])
        # The symmetric whitening is unique, so it does not depend on how the eigenvectors come out.
        whitener = _GAIN * (scaled * gains[None, :]) @ axes.T
        offset = jnp.pad((centre - 0.5) / PRIOR_STD, (0, len(scale)))
        features = values @ jnp.concatenate([slopes[best] / PRIOR_STD, whitener], axis=1) + offset[None, :]
    return View(features, jnp.sqrt(errors[best] + 1e-12) / PRIOR_STD)
