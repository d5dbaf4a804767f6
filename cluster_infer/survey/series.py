"""Stacks at several masses in one universe, which share their emulator and calibration errors."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from cluster_infer.common.devices import host_rng, map_chunks
from cluster_infer.emulator.model import Emulator
from cluster_infer.emulator.process import mass_correlations
from cluster_infer.survey.simulate import Draws, compose, normals_needed
from cluster_infer.survey.stacking import uniforms_needed
from cluster_infer.survey.survey import Survey

__all__ = ["mass_modes", "simulate_series"]

_MODES = 5  # Of an error's smooth variation with mass.


def mass_modes(emulator: Emulator, log_masses: np.ndarray) -> np.ndarray:
    """``(bins, masses, modes)`` unit vectors, whose products correlate a component's error between masses."""
    levels, axes = np.linalg.eigh(mass_correlations(emulator, log_masses))
    shapes = (axes * np.sqrt(np.maximum(levels, 0))[:, None, :])[..., -_MODES:]
    return shapes / np.linalg.norm(shapes, axis=2, keepdims=True)


@jax.jit
def _stacks(
    emulator: Emulator, survey: Survey, theta: jax.Array, log_mass: float, n_halos: float, draws: Draws
) -> jax.Array:
    per_row = (jnp.full(len(theta), x, theta.dtype) for x in (log_mass, n_halos))
    return map_chunks(partial(compose, emulator, survey), theta, *per_row, draws, size=256)[0]


def simulate_series(
    key: jax.Array,
    emulator: Emulator,
    survey: Survey,
    theta: np.ndarray,
    log_masses: np.ndarray,
    n_halos: int,
) -> Iterator[np.ndarray]:
    """Yield the ``(rows, bins)`` log10 stacks of each mass in turn, before any measurement noise.

    Independent draws would let many masses average away errors that they have in common.
    """
    rng, layout, rows = host_rng(key), emulator.layout, len(theta)
    shapes = mass_modes(emulator, log_masses)
    modes = rng.standard_normal((shapes.shape[2], rows, layout.bins), "f4") @ emulator.scatter.coupling
    calibration = rng.standard_normal((rows, len(layout.names)), "f4")
    for i, log_mass in enumerate(log_masses):
        own = rng.standard_normal((rows, normals_needed(layout) - len(layout.names)), "f4")
        members = rng.random((rows, uniforms_needed(emulator, survey)), "f4")
        draws = Draws(members, np.einsum("mrb,bm->rb", modes, shapes[:, i]), np.hstack([own, calibration]))
        yield np.asarray(_stacks(emulator, survey, theta, log_mass, n_halos, draws))
