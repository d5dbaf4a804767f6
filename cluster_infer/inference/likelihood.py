"""A heavy-tailed density of the observed bins, in a form that costs one matrix product."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy import stats

from cluster_infer.emulator.model import Emulator
from cluster_infer.inference.priors import unit_values
from cluster_infer.parameters import from_unit
from cluster_infer.survey.geometry import Geometry, typical_logs

__all__ = ["Density", "log_density", "make_density", "to_theta"]

_DEGREES = 4.0  # Of freedom of the Student-t tail.
_INFLATIONS = np.exp(0.1 * np.arange(128))


class Density(NamedTuple):
    """A mixture of Gaussians with covariance ``inflation * scatter + rest``, diagonal in one basis; a pytree.

    Attributes:
        emulator: Its mean only.
        geometry: The bins.
        priors: From ``prior_table``.
        centre: ``(bins,)`` near the typical logs; subtracting it first keeps float32 accurate.
        basis: ``(bins, bins)``.
        target: ``(bins,)`` the observation less the centre, in the basis.
        precision: ``(bins, inflations)`` in the basis.
        constant: ``(inflations,)`` the log of each term's weight and normalisation.
    """

    emulator: Emulator
    geometry: Geometry
    priors: Any
    centre: Any
    basis: Any
    target: Any
    precision: Any
    constant: Any


def make_density(
    emulator: Emulator,
    geometry: Geometry,
    priors: np.ndarray,
    logs: np.ndarray,
    centre: np.ndarray,
    scatter: np.ndarray,
    rest: np.ndarray,
) -> Density:
    """The density of ``(bins,)`` ``logs``, given the covariance of the ``scatter`` and of all other errors.

    The inflation follows the inverse gamma distribution that makes a Student-t, raised to at least 1: data
    that are smoother than a simulated stack must not be taken as more precise.
    """
    levels, basis = scipy.linalg.eigh(scatter, rest)
    variances = 1 + np.outer(np.maximum(levels, 0), _INFLATIONS)
    edges = np.concatenate([[0], np.sqrt(_INFLATIONS[1:] * _INFLATIONS[:-1]), [np.inf]])
    weights = -np.diff(stats.gamma.cdf(1 / np.maximum(edges, 1e-300), _DEGREES / 2, scale=2 / _DEGREES))
    constant = np.log(weights) - 0.5 * (np.log(2 * np.pi * variances).sum(0) + np.linalg.slogdet(rest)[1])
    mean_only = dataclasses.replace(emulator, errors=None, scatter=None)
    return Density(
        mean_only, geometry, priors, centre, basis, (logs - centre) @ basis, 1 / variances, constant
    )


def log_density(density: Density, theta: jax.Array) -> jax.Array:
    """``(rows,)`` log likelihoods of ``(rows, parameters)`` physical values."""
    typical = typical_logs(density.emulator, density.geometry, theta) - density.centre[None]
    misfit = density.target[None] - jnp.matmul(typical, density.basis, precision="highest")
    chi2 = jnp.matmul(misfit**2, density.precision, precision="highest")
    return jax.nn.logsumexp(density.constant[None] - chi2 / 2, axis=1)


def to_theta(density: Density, normals: Any) -> Any:
    """``(rows, parameters)`` unit normals as physical values that follow the priors."""
    return from_unit(density.emulator.prior, unit_values(density.priors, normals))
