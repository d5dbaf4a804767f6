"""How observed stacks spread around the typical halo: the draws of ``simulate``, on the observer's bins."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import block_diag

from cluster_infer.common.devices import map_chunks
from cluster_infer.emulator.model import Emulator
from cluster_infer.emulator.process import central_logs, component_errors, draw_error
from cluster_infer.suites.suite import MASS_RANGE
from cluster_infer.survey.geometry import Geometry, interpolation, log_hubble, rescaling
from cluster_infer.survey.observation import Observation
from cluster_infer.survey.series import mass_modes
from cluster_infer.survey.stacking import draw_stack, narrow_bins, uniforms_needed
from cluster_infer.survey.survey import Survey, per_bin, systematics

__all__ = ["DRAWS", "Spread", "find_spread", "measurement_noise", "scatter_covariance"]

DRAWS, _FOLDS = 2048, 4
_FEW = 32  # Stacks up to this size are drawn without a place for every halo of the pool.
_POINTS = 64  # Of parameter space, over which the emulator's error is averaged.
# A few hundred haloes cannot show which combinations of bins are truly quiet. Each bin gets this share of its
# variance again, correlated over so many dex in radius, so that no posterior relies on those that seem so.
_CAUTION, _REACH = 0.3, 0.3
_SMALLEST = 1e-3  # dex; float32 rounding of the emulator.


class Spread(NamedTuple):
    """All in dex, over the used bins of all stacks.

    Attributes:
        scatter: ``(DRAWS, bins)`` offsets of random stacks from the typical halo, from halo scatter alone.
        folds: ``(folds, DRAWS / folds, bins)`` the same from disjoint sets of haloes, each around its mean.
        error: ``(bins, bins)`` covariance of the emulator's error, which stacks share.
        systematic: ``(bins, bins)`` of each bin's floor, and of the calibration, which stacks share.
        nearness: ``(bins, bins)`` a correlation that falls with radial distance, within a type and stack.
        weights: ``(bins, suite's bins)`` of the interpolation.
        stack: ``(bins,)``.
    """

    scatter: np.ndarray
    folds: np.ndarray
    error: np.ndarray
    systematic: np.ndarray
    nearness: np.ndarray
    weights: np.ndarray
    stack: np.ndarray


@jax.jit
def _offsets(
    uniforms: jax.Array, emulator: Emulator, survey: Survey, point: tuple[jax.Array, ...], rescale: jax.Array
) -> jax.Array:
    theta, log_mass, n_halos = point
    draw = partial(draw_stack, emulator=emulator, survey=survey, theta=theta, log_mass=log_mass)
    stacks = map_chunks(partial(draw, n_halos=n_halos, rescale=rescale), uniforms, size=128)
    return stacks - central_logs(emulator, theta, log_mass)


def _draw_scatter(
    rng: np.random.Generator, emulator: Emulator, observation: Observation, theta: np.ndarray, log_mass: float
) -> np.ndarray:
    """``(2 * folds, DRAWS / folds, suite's bins)``: from all haloes, and then from each fold of them."""
    survey = Survey(observation.survey.statistic, mass_width=observation.mass_width)
    size = uniforms_needed(emulator, survey, _FEW if observation.n_halos <= _FEW else len(emulator.inputs))
    point = theta[None], np.array([log_mass]), np.array([observation.n_halos], float)
    residuals, rescale = np.asarray(emulator.scatter.residuals), rescaling(emulator.layout, observation)
    pools = [np.repeat(residuals[fold::_FOLDS], _FOLDS, axis=0) for fold in range(_FOLDS)]
    draws = []
    for pool in [residuals] * _FOLDS + pools:
        pool = pool.take(np.arange(len(residuals)), axis=0, mode="clip")
        scatter = dataclasses.replace(emulator.scatter, residuals=pool)
        uniforms = rng.random((DRAWS // _FOLDS, size), "f4")
        if observation.unknown_width and survey.mass_width:
            uniforms = narrow_bins(uniforms, rng.random((len(uniforms), 1), "f4") ** 2)
        trial = dataclasses.replace(emulator, errors=None, scatter=scatter)
        draws.append(_offsets(uniforms, trial, survey, point, rescale))
    return np.array(draws, float)


@jax.jit
def _error_factor(emulator: Emulator, theta: jax.Array, log_mass: jax.Array, modes: jax.Array) -> jax.Array:
    """``(modes * bins, bins)``: the errors that ``simulate_series`` makes of each of its unit normals."""
    variance = component_errors(emulator, theta, jnp.full(len(theta), log_mass)) ** 2
    normals = (emulator.scatter.coupling[None] * modes.T[:, None]).reshape(-1, len(modes))
    return draw_error(normals, emulator, jnp.sqrt(variance.mean(0, keepdims=True)))


def find_spread(
    emulator: Emulator, observations: Sequence[Observation], geometry: Geometry, theta: np.ndarray
) -> Spread:
    """The spread for ``(rows, parameters)`` draws of the prior; it is the same for every call."""
    layout, rng, middle = emulator.layout, np.random.default_rng(0), np.median(theta, axis=0)
    log_h = log_hubble(layout, middle[None])[0]
    weights = interpolation(layout, geometry, log_h)
    masses = np.clip(geometry.log_mass @ [1, log_h], *MASS_RANGE)
    modes = mass_modes(emulator, masses) if len(masses) > 1 else np.ones((layout.bins, 1, 1))
    draws, errors, floors, calibrations, whites = [], [], [], [], []
    for i, observation in enumerate(observations):
        own = weights[geometry.stack == i]
        draws.append(_draw_scatter(rng, emulator, observation, middle, masses[i]) @ own.T)
        errors.append(own @ np.asarray(_error_factor(emulator, theta[:_POINTS], masses[i], modes[:, i])).T)
        floor, calibration, types = systematics(observation.survey, layout)
        floors.append(own @ floor)
        calibrations.append((own * calibration) @ np.eye(len(layout.names))[types])
        # Interpolation averages two bins' errors; the observer's bin keeps the full variance.
        whites.append(own @ own.T + np.diag(1 - (own**2).sum(1)))
    whole, folds = np.split(np.concatenate(draws, axis=2), 2)
    error, floor, calibration = map(np.concatenate, (errors, floors, calibrations))
    systematic = block_diag(*whites) * np.outer(floor, floor) + calibration @ calibration.T
    radius, group = geometry.log_radius @ [1, log_h], geometry.first + layout.bins * geometry.stack
    return Spread(
        scatter=whole.reshape(DRAWS, -1),
        folds=folds - folds.mean(1, keepdims=True),
        error=error @ error.T,
        systematic=systematic + _SMALLEST**2 * np.eye(len(floor)),
        nearness=np.exp(-abs(radius[:, None] - radius[None]) / _REACH) * (group[:, None] == group[None]),
        weights=weights,
        stack=geometry.stack,
    )


def scatter_covariance(spread: Spread, draws: np.ndarray) -> np.ndarray:
    """``(bins, bins)`` of ``(..., bins)`` draws of the scatter, with the caution that new haloes need."""
    draws = draws.reshape(-1, draws.shape[-1])
    draws = draws - draws.mean(0)
    covariance = draws.T @ draws / len(draws) * (spread.stack[:, None] == spread.stack[None])
    std = np.sqrt(np.diag(covariance) + np.diag(spread.error))
    return covariance + _CAUTION * spread.nearness * np.outer(std, std)


def measurement_noise(
    emulator: Emulator, observations: Sequence[Observation], used: Sequence[np.ndarray], spread: Spread
) -> tuple[np.ndarray, np.ndarray]:
    """The ``(bins, bins)`` covariance of the linear values, and ``(bins,)`` errors in proportion to them."""
    covariances, fractions = [], []
    for i, (observation, rows) in enumerate(zip(observations, used, strict=True)):
        fraction, absolute = (
            spread.weights[spread.stack == i] @ per_bin(observation.survey, setting, emulator.layout)
            for setting in ("noise", "absolute_noise")
        )
        stated = observation.covariance is not None
        covariances.append(observation.covariance[np.ix_(rows, rows)] if stated else np.diag(absolute**2))
        fractions.append(0 * fraction if stated else fraction)
    return block_diag(*covariances), np.concatenate(fractions)
