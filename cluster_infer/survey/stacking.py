"""Combine haloes into a stack, at a cost that does not depend on how many there are."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cluster_infer.emulator.model import Emulator
from cluster_infer.emulator.process import central_logs
from cluster_infer.emulator.scatter import draw_residuals, mass_rank, pool_size
from cluster_infer.suites.suite import MASS_RANGE
from cluster_infer.survey.survey import Survey

__all__ = ["combine", "draw_stack", "effective_count", "narrow_bins", "uniforms_needed"]

_MAX_MEMBERS = 255
_BISECTIONS = 14
_LN10 = math.log(10)


def _members(emulator: Emulator) -> int:
    return min(pool_size(len(emulator.inputs)), _MAX_MEMBERS)


def uniforms_needed(emulator: Emulator, survey: Survey, most_halos: int = _MAX_MEMBERS) -> int:
    """How many random numbers :func:`draw_stack` takes for each stack of up to ``most_halos``."""
    return min(_members(emulator), most_halos) * (2 if survey.mass_width else 1)


def narrow_bins(uniforms: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Alter :func:`draw_stack`'s numbers so that each row fills a ``(rows, 1)`` share of its mass bin."""
    picks, places = np.split(uniforms, 2, axis=1)
    return np.hstack([picks, 0.5 + shares * (places - 0.5)])


def effective_count(n_halos: Any, pool: int) -> jax.Array:
    """How many draws from a pool of known haloes vary as much as a new stack of ``n_halos`` does.

    The new stack differs from the population with a variance of σ²/N, and the pool does with σ²/pool.
    """
    return jnp.maximum(jnp.round(1 / (1 / n_halos + 1 / pool)), 1)


def _median(logs: jax.Array, present: jax.Array) -> jax.Array:
    """Bracket the lower middle value by bisection, which is far faster than sorting on a CPU."""
    count, padded = present.sum(1), jnp.where(present, logs, jnp.inf)
    frozen = jax.lax.stop_gradient(padded)

    def halve(_: Any, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bracket
        middle = (low + high) / 2
        enough = 2 * jnp.sum(frozen <= middle[:, None], axis=1, dtype=logs.dtype) >= count
        return jnp.where(enough, low, middle), jnp.where(enough, middle, high)

    bracket = frozen.min(1), jnp.where(present, frozen, -jnp.inf).max(1)
    below = frozen <= jax.lax.fori_loop(0, _BISECTIONS, halve, bracket)[1][:, None]
    lower = jnp.where(below, padded, -jnp.inf).max(1)
    upper = jnp.where(2 * below.sum(1) > count, lower, jnp.where(below, jnp.inf, padded).min(1))
    return (jnp.logaddexp(_LN10 * lower, _LN10 * upper) - math.log(2)) / _LN10


def combine(statistic: str, logs: jax.Array, present: jax.Array) -> jax.Array:
    """``(rows, bins)`` log10 of the stacks of ``(rows, members, bins)`` log10 profiles.

    Only members that are ``present``, ``(rows, members, 1)``, count.
    """
    if statistic == "median":
        return _median(logs, present)
    if statistic == "geometric":
        return jnp.where(present, logs, 0).sum(1) / present.sum(1)
    # The values are offsets from the typical halo, so within 35 dex of it they cannot overflow.
    return jnp.log10(jnp.where(present, jnp.exp(_LN10 * jnp.clip(logs, -35, 35)), 0).sum(1) / present.sum(1))


def draw_stack(
    uniforms: jax.Array,
    emulator: Emulator,
    survey: Survey,
    theta: jax.Array,
    log_mass: jax.Array,
    n_halos: jax.Array,
    rescale: jax.Array | None = None,
) -> jax.Array:
    """``(rows, bins)`` log10 of random stacks with halo scatter as their only error, for one chunk.

    One row of ``theta``, ``log_mass`` and ``n_halos`` serves for all. If members are stacked on radii scaled
    by their own size, ``rescale`` is the two ``(bins, bins)`` matrices that move the profiles of the lightest
    and the heaviest to the radii of the middle one.
    """
    members, scatter = uniforms.shape[1] // (2 if survey.mass_width else 1), emulator.scatter
    present = jnp.arange(members)[None, :] < effective_count(n_halos, _members(emulator))[:, None]
    centre = central_logs(emulator, theta, log_mass)
    if not survey.mass_width:
        ranks = jnp.broadcast_to(mass_rank(scatter, log_mass)[:, None], present.shape)
        offsets = draw_residuals(uniforms[:, :members], scatter, ranks)
    else:
        # Members sit at -1 to 1 across the bin, around their mean; the profile is a parabola through it.
        place = 2 * uniforms[:, members:] - 1
        place -= place.mean(1, where=present, keepdims=True)
        reach = survey.mass_width / 2
        middle = jnp.clip(log_mass, MASS_RANGE[0] + reach, MASS_RANGE[1] - reach)
        low, mid, high = jax.lax.map(
            lambda step: central_logs(emulator, theta, jnp.clip(middle + step, *MASS_RANGE)),
            jnp.array([-reach, 0, reach]),
        )
        if rescale is not None:
            low, high = jnp.matmul(jnp.stack([low, high]), rescale, precision="highest")
        curvature = (high + low) / 2 - mid
        slope = (high - low) / 2 + 2 * curvature * ((log_mass - middle) / reach)[:, None]
        ranks = mass_rank(scatter, log_mass[:, None] + reach * place)
        trend = place[..., None] * (slope[:, None] + place[..., None] * curvature[:, None])
        offsets = draw_residuals(uniforms[:, :members], scatter, ranks) + trend
    return centre + combine(survey.statistic, offsets, present[..., None])
