"""Forecasts: what a survey would teach about each parameter, and which of its bins would teach it."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import cho_factor, cho_solve

from cluster_infer.emulator.model import Emulator
from cluster_infer.emulator.predict import as_points
from cluster_infer.inference.mlp import PRIOR_STD
from cluster_infer.parameters import coordinate_bounds, from_unit, to_unit
from cluster_infer.suites.suite import Layout
from cluster_infer.survey.forward import make_forward
from cluster_infer.survey.geometry import Geometry, typical_logs
from cluster_infer.survey.observation import make_observation
from cluster_infer.survey.simulate import check_errors
from cluster_infer.survey.spread import scatter_covariance
from cluster_infer.survey.survey import Survey, observed_bins

__all__ = ["Forecast", "forecast"]


class Forecast(NamedTuple):
    """All in the prior's coordinate. The box counts as a Gaussian prior of the same variance.

    Attributes:
        fisher: ``(parameters, parameters)`` of the data alone.
        covariance: ``(parameters, parameters)`` with the prior.
        std: ``(parameters,)`` marginal standard deviations.
        contraction: ``(parameters,)`` 1 - that variance / the prior's.
        by_bin: ``{profile: (parameters, bins)}`` each bin's part in the contraction; they add up to it. A bin
            that mainly cancels another's error can be negative.
        alone: ``{profile: (parameters,)}`` the contraction from that type alone.
        without: ``{profile: (parameters,)}`` from all the other types.
        layout: That of the suite.
    """

    fisher: np.ndarray
    covariance: np.ndarray
    std: np.ndarray
    contraction: np.ndarray
    by_bin: dict[str, np.ndarray]
    alone: dict[str, np.ndarray]
    without: dict[str, np.ndarray]
    layout: Layout


@jax.jit
def _slopes(emulator: Emulator, geometry: Geometry, unit: jax.Array) -> tuple[jax.Array, jax.Array]:
    def logs(unit: jax.Array) -> jax.Array:
        return typical_logs(emulator, geometry, from_unit(emulator.prior, unit[None]))[0]

    return logs(unit), jax.jacfwd(logs)(unit)


def forecast(
    emulator: Emulator, survey: Survey, theta: Any, log_mass: ArrayLike, n_halos: ArrayLike
) -> Forecast:
    """The Fisher matrix of a survey at ``(parameters,)`` physical values, with the likelihood's covariance.

    ``log_mass`` and ``n_halos`` are numbers, or ``(stacks,)`` for stacks that share their emulator error and
    calibration. The slopes are the emulator's, by automatic differentiation. Where a parameter has little
    effect they are partly the fit's noise, which overstates a small contraction.
    """
    check_errors(emulator)
    layout, prior, theta = emulator.layout, emulator.prior, np.asarray(theta, float)
    if theta.ndim != 1 or max(np.ndim(log_mass), np.ndim(n_halos)) > 1:
        raise ValueError(
            f"a forecast takes one row of theta, got shape {theta.shape}, and one list of stacks"
        )
    as_points(emulator, theta, log_mass)
    observed = observed_bins(survey, layout)
    grids = zip(layout.slices.items(), layout.radii, strict=True)
    radii = {name: np.array(x)[observed[bins]] for (name, bins), x in grids if observed[bins].any()}
    blank = {name: np.ones(len(x)) for name, x in radii.items()}
    stacks = [
        make_observation(survey, blank, radii, *stack, mass=layout.mass)
        for stack in np.broadcast(log_mass, n_halos)
    ]
    forward = make_forward(emulator, stacks, theta[None], np.stack([theta, theta]))
    spread = forward.spread
    logs, slopes = (np.asarray(x, float) for x in _slopes(emulator, forward.geometry, to_unit(prior, theta)))
    noise = np.diag(forward.noise) / 100 ** (logs + spread.scatter.mean(0)) + forward.fraction**2
    total = scatter_covariance(spread, spread.scatter) + spread.error + spread.systematic
    total += np.diag(noise) / math.log(10) ** 2

    def solve(kept: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The Fisher matrix and covariance in the unit cube, and each bin's part in the contraction."""
        weighted = cho_solve(cho_factor(total[np.ix_(kept, kept)]), slopes[kept])
        fisher = slopes[kept].T @ weighted
        covariance = np.linalg.inv(fisher + np.eye(len(theta)) / PRIOR_STD**2)
        return fisher, covariance, (weighted @ covariance * slopes[kept]).T

    fisher, covariance, parts = solve(np.ones(len(logs), bool))
    by_bin, width = parts @ spread.weights, np.diff(coordinate_bounds(prior), axis=0)[0]
    types = {name: forward.geometry.first == layout.slices[name].start for name in radii}
    return Forecast(
        fisher=fisher / np.outer(width, width),
        covariance=covariance * np.outer(width, width),
        std=np.sqrt(np.diag(covariance)) * width,
        contraction=parts.sum(1),
        by_bin={name: by_bin[:, layout.slices[name]] for name in radii},
        alone={name: solve(own)[2].sum(1) for name, own in types.items()},
        without={name: solve(~own)[2].sum(1) for name, own in types.items()},
        layout=layout,
    )
