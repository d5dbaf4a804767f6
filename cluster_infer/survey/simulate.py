"""Random observations of stacked profiles."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cluster_infer.common.devices import is_traced
from cluster_infer.common.sharding import spread
from cluster_infer.emulator.model import Emulator, check_emulator
from cluster_infer.emulator.predict import (
    Profiles,
    as_points,
    fits_precision,
    in_order,
    map_points,
    name_profiles,
    to_linear,
)
from cluster_infer.emulator.process import component_errors, draw_error
from cluster_infer.suites.suite import Layout
from cluster_infer.survey.stacking import draw_stack, uniforms_needed
from cluster_infer.survey.survey import Survey, observed_bins, per_bin, systematics

__all__ = [
    "Draws",
    "check_count",
    "check_errors",
    "compose",
    "measure",
    "normals_needed",
    "simulate",
    "simulate_logs",
]

_CHUNK = 256


class Draws(NamedTuple):
    """The random numbers of each row: for ``draw_stack``, for ``draw_error`` and for :func:`measure`."""

    members: Any
    emulator: Any
    survey: Any


def check_count(n_halos: Any) -> None:
    """Raise if any concrete ``n_halos`` is not a whole number of at least 1."""
    if not is_traced(n_halos):
        counts = np.ravel(np.asarray(n_halos, float))
        if (bad := counts[~(np.isfinite(counts) & (counts >= 1) & (counts == np.round(counts)))]).size:
            raise ValueError(f"n_halos must be a whole number of at least 1, got {bad[0]:g}")


def check_errors(emulator: Emulator) -> None:
    """Raise unless ``emulator`` knows its errors, as anything that answers for an observation must."""
    check_emulator(emulator)
    if emulator.recipe == "paper":
        raise ValueError(
            "the paper recipe has no halo scatter or emulator error, so it cannot stand for an observation: "
            "fit the emulator with the default recipe, or use emulate or run_study"
        )


def normals_needed(layout: Layout) -> int:
    """How many random numbers :func:`measure` takes for each stack."""
    return 2 * layout.bins + len(layout.names)


def measure(
    normals: jax.Array, layout: Layout, survey: Survey, logs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Observe ``(rows, bins)`` log10 stacks, given ``(rows, normals_needed(layout))`` unit normals.

    Returns:
        The logs with systematic errors, NaN outside the survey; and the factor by which measurement noise
        multiplies each linear value, which can be negative.
    """
    per_floor, per_noise, per_type = jnp.split(normals, [layout.bins, 2 * layout.bins], axis=1)
    noise, absolute = (per_bin(survey, setting, layout)[None] for setting in ("noise", "absolute_noise"))
    floor, calibration, types = systematics(survey, layout)
    logs += floor[None] * per_floor
    logs += calibration[None] * per_type[:, types]
    factor = jnp.ones_like(logs)
    if noise.any() or absolute.any():
        excess = jnp.minimum(np.log10(np.maximum(absolute, 1e-300)) - logs, 30)
        # hypot has no gradient at the origin, where a bin without noise would put it.
        factor += jnp.hypot(np.maximum(noise, 1e-12), jnp.exp(math.log(10) * excess)) * per_noise
    return jnp.where(observed_bins(survey, layout)[None], logs, jnp.nan), factor


def compose(
    emulator: Emulator,
    survey: Survey,
    theta: jax.Array,
    log_mass: jax.Array,
    n_halos: jax.Array,
    draws: Draws,
) -> tuple[jax.Array, jax.Array]:
    """Stack the haloes, add the emulator's error and :func:`measure` the sum, for one chunk of rows."""
    logs = draw_stack(draws.members, emulator, survey, theta, log_mass, n_halos)
    logs += draw_error(draws.emulator, emulator, component_errors(emulator, theta, log_mass))
    return measure(draws.survey, emulator.layout, survey, jnp.where(n_halos[:, None] >= 1, logs, jnp.nan))


def _observe(emulator: Emulator, survey: Survey, logs: Any, factors: Any) -> Profiles:
    layout, observed = emulator.layout, observed_bins(survey, emulator.layout)
    # NaN goes back in last, or it would reach the gradients of the observed bins.
    xp: Any = np if isinstance(logs, np.ndarray) else jnp
    mask = observed.reshape((1,) * (logs.ndim - 1) + (-1,))
    values = to_linear(emulator, name_profiles(emulator, xp.where(mask, logs, 0)))
    return {
        name: xp.where(mask[..., bins], values[name] * factors[..., bins], np.nan)
        for name, bins in layout.slices.items()
        if observed[bins].any()
    }


@spread
@partial(jax.jit, static_argnames="linear")
def simulate_logs(
    key: jax.Array,
    emulator: Emulator,
    survey: Survey,
    theta: jax.Array,
    log_mass: jax.Array,
    n_halos: jax.Array,
    linear: bool = False,
) -> Any:
    """The two ``(..., bins)`` tables of :func:`measure` for random stacks or, if ``linear``, the profiles."""
    layout = emulator.layout

    def rows(theta: jax.Array, log_mass: jax.Array, n_halos: jax.Array, numbers: jax.Array) -> Any:
        # One generator for the whole chunk: each further one takes a tenth of a second to compile.
        sizes = np.cumsum([uniforms_needed(emulator, survey), layout.bins, normals_needed(layout)])
        uniforms = jax.random.uniform(
            jax.random.fold_in(key, numbers.max(initial=0)), (len(theta), sizes[-1]), minval=1e-7
        )
        uniforms = jax.lax.optimization_barrier(uniforms)
        normals = jax.lax.optimization_barrier(
            math.sqrt(2) * jax.lax.erf_inv(2 * uniforms[:, sizes[0] :] - 1)
        )
        errors = jnp.matmul(normals[:, : layout.bins], emulator.scatter.coupling, precision="highest")
        draws = Draws(uniforms[:, : sizes[0]], errors, normals[:, layout.bins :])
        measured = compose(emulator, survey, theta, log_mass, n_halos, draws)
        return _observe(emulator, survey, *measured) if linear else measured

    shape = jnp.broadcast_shapes(theta.shape[:-1], log_mass.shape, n_halos.shape)
    return map_points(
        rows, theta, log_mass, n_halos, jnp.arange(math.prod(shape)).reshape(shape), size=_CHUNK
    )


def simulate(
    key: jax.Array, emulator: Emulator, survey: Survey, theta: Any, log_mass: Any, n_halos: Any
) -> Profiles:
    """Draw one random stack for each row, as the survey would measure it.

    A stack holds halo scatter, emulator error, the systematic floor and measurement noise. Rows are
    independent, in their emulator error too. The cost does not depend on ``n_halos``. Works under ``jit``,
    ``vmap`` and ``grad``, where values out of range give NaN.

    Args:
        key: A JAX random key.
        emulator: From ``fit_emulator``.
        survey: How the stack is formed and measured.
        theta: ``(..., parameters)`` physical values.
        log_mass: The mean of the members' log10 masses; broadcast with the rows of ``theta``.
        n_halos: The number of members; broadcast likewise.

    Returns:
        ``{name: (..., bins)}`` linear values of the observed profile types, NaN outside the radial range.
    """
    check_errors(emulator)
    theta, log_mass = as_points(emulator, theta, log_mass)
    observed_bins(survey, emulator.layout)
    check_count(n_halos)
    try:
        np.broadcast_shapes(theta.shape[:-1], log_mass.shape, np.shape(n_halos))
    except ValueError:
        raise ValueError(f"n_halos of shape {np.shape(n_halos)} does not broadcast with the rows") from None
    arguments = key, emulator, survey, theta, log_mass, jnp.asarray(n_halos, float)
    if fits_precision(emulator) or is_traced(arguments):
        return in_order(emulator, simulate_logs(*arguments, linear=True))
    return _observe(emulator, survey, *jax.device_get(simulate_logs(*arguments)))
