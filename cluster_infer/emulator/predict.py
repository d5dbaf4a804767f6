"""Predict from a fitted emulator, in chunks and under any JAX transformation."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cluster_infer.common.devices import is_traced, map_chunks
from cluster_infer.common.sharding import spread
from cluster_infer.emulator.model import Emulator, check_emulator
from cluster_infer.emulator.process import bin_errors, central_logs, component_errors, groups_at_once
from cluster_infer.emulator.scatter import mass_rank
from cluster_infer.parameters import check_theta
from cluster_infer.suites.suite import check_mass

__all__ = [
    "Prediction",
    "as_points",
    "emulate",
    "fits_precision",
    "in_order",
    "map_points",
    "name_profiles",
    "predict",
    "to_linear",
]

Profiles = dict[str, Any]
# Entries of one kernel block: a few MB, so that it stays in the processor's cache.
_BLOCK = 3_000_000


class Prediction(NamedTuple):
    """Three ``{name: (..., bins)}``, in dex (or in the output's own unit, if it is signed).

    The paper recipe has only a mean; the other two are then NaN.

    Attributes:
        mean: log10 of the typical halo's profile.
        error: The emulator's uncertainty about it, which no stacking reduces.
        scatter: The standard deviation of single haloes of that mass.
    """

    mean: Profiles
    error: Profiles
    scatter: Profiles


def as_points(emulator: Emulator, theta: Any, log_mass: Any) -> tuple[Any, Any]:
    """Check what is concrete, and return ``theta`` and ``log_mass`` as arrays."""
    check_emulator(emulator)
    if not is_traced(theta):
        check_theta(emulator.prior, theta)
    if not is_traced(log_mass):
        check_mass(log_mass)
    theta, log_mass = jnp.asarray(theta, float), jnp.asarray(log_mass, float)
    if theta.shape[-1:] != (len(emulator.prior.names),):
        raise ValueError(f"theta must have shape (..., {len(emulator.prior.names)}), got {theta.shape}")
    try:
        np.broadcast_shapes(theta.shape[:-1], log_mass.shape)
    except ValueError:
        raise ValueError(
            f"log_mass must broadcast with the rows of theta, {theta.shape[:-1]}, got {log_mass.shape}"
        ) from None
    return theta, log_mass


def map_points(function: Any, theta: jax.Array, *per_row: jax.Array, size: int) -> Any:
    """Broadcast the rows of ``theta`` with arrays of one value per row, and apply ``function`` in chunks."""
    shape = jnp.broadcast_shapes(theta.shape[:-1], *(x.shape for x in per_row))
    theta = jnp.broadcast_to(theta, shape + theta.shape[-1:]).reshape(math.prod(shape), theta.shape[-1])
    result = map_chunks(function, theta, *(jnp.broadcast_to(x, shape).ravel() for x in per_row), size=size)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), result)


def name_profiles(emulator: Emulator, table: jax.Array) -> Profiles:
    """Split ``(..., bins)`` by output."""
    return {name: table[..., bins] for name, bins in emulator.layout.slices.items()}


def fits_precision(emulator: Emulator) -> bool:
    """Whether linear values fit the floating-point type that JAX now uses."""
    return not emulator.extreme or jax.dtypes.canonicalize_dtype(float) == np.float64


def to_linear(emulator: Emulator, logs: Profiles) -> Profiles:
    """Undo the logarithms: in JAX where the values fit its precision, and otherwise in NumPy's float64."""
    if not fits_precision(emulator) and is_traced(logs):
        raise ValueError(
            "this suite's values lie beyond the range of float32. Under jit, vmap or grad, use the log10 "
            "values of predict, enable float64, or build the suite in other units"
        )

    def power(x: Any) -> Any:
        if not fits_precision(emulator):
            return 10 ** np.asarray(x, float)
        return jnp.maximum(jnp.exp(math.log(10) * x), jnp.finfo(x.dtype).tiny)

    return {name: x if name in emulator.layout.signed else power(x) for name, x in logs.items()}


def _chunk(emulator: Emulator) -> int:
    return max(_BLOCK // (len(emulator.inputs) * groups_at_once(emulator)), 256)


def _run(compiled: Any, emulator: Emulator, theta: jax.Array, log_mass: jax.Array, *more: Any) -> Any:
    """Call ``compiled``, on all devices if there is more than one chunk."""
    rows = math.prod(np.broadcast_shapes(theta.shape[:-1], log_mass.shape))
    return (spread(compiled) if rows > _chunk(emulator) else compiled)(emulator, theta, log_mass, *more)


@partial(jax.jit, static_argnames="linear")
def _emulate(emulator: Emulator, theta: jax.Array, log_mass: jax.Array, linear: bool) -> Profiles:
    def rows(theta: jax.Array, log_mass: jax.Array) -> Profiles:
        logs = name_profiles(emulator, central_logs(emulator, theta, log_mass))
        return to_linear(emulator, logs) if linear else logs

    return map_points(rows, theta, log_mass, size=_chunk(emulator))


@jax.jit
def _predict(emulator: Emulator, theta: jax.Array, log_mass: jax.Array) -> Prediction:
    def rows(theta: jax.Array, log_mass: jax.Array) -> Prediction:
        mean = central_logs(emulator, theta, log_mass)
        if emulator.recipe == "paper":
            return Prediction(*(name_profiles(emulator, x) for x in (mean, jnp.nan * mean, jnp.nan * mean)))
        error = bin_errors(emulator, component_errors(emulator, theta, log_mass))
        scatter = emulator.scatter.std[mass_rank(emulator.scatter, log_mass)] + 0 * mean
        return Prediction(*(name_profiles(emulator, table) for table in (mean, error, scatter)))

    return map_points(rows, theta, log_mass, size=_chunk(emulator))


def in_order(emulator: Emulator, profiles: Profiles) -> Profiles:
    """Restore the suite's order of outputs, which ``jit`` sorts."""
    return {name: profiles[name] for name in emulator.layout.names if name in profiles}


def emulate(emulator: Emulator, theta: Any, log_mass: Any) -> Profiles:
    """The typical halo's profiles: 10 to the power of the central log profile.

    Works under ``jit``, ``vmap`` and ``grad``. Values outside the prior box raise when concrete and give NaN
    when traced. Pass a large batch directly: it is then chunked, which ``vmap`` would undo, and shared
    among the devices.

    Args:
        emulator: From ``fit_emulator``.
        theta: ``(..., parameters)`` physical values.
        log_mass: log10 of the mass in Msun, from 10 to 16; broadcast with the rows of ``theta``.

    Returns:
        ``{name: (..., bins)}`` linear physical values.
    """
    theta, log_mass = as_points(emulator, theta, log_mass)
    profiles = in_order(emulator, _run(_emulate, emulator, theta, log_mass, fits_precision(emulator)))
    return profiles if fits_precision(emulator) else to_linear(emulator, profiles)


def predict(emulator: Emulator, theta: Any, log_mass: Any) -> Prediction:
    """The central log profile, the emulator's error and the halo scatter; arguments as for ``emulate``."""
    prediction = _run(_predict, emulator, *as_points(emulator, theta, log_mass))
    return Prediction(*(in_order(emulator, profiles) for profiles in prediction))
