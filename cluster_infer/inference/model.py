"""The joint model of one or more observed stacks: priors, likelihood and fit test."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cluster_infer.emulator.model import Emulator, check_emulator
from cluster_infer.emulator.predict import as_points, map_points
from cluster_infer.inference.examples import usual_masses
from cluster_infer.inference.goodness import FitTest, judge, make_reference
from cluster_infer.inference.likelihood import Density, log_density, make_density, to_theta
from cluster_infer.inference.linearise import linearise
from cluster_infer.inference.priors import prior_notes, prior_table, unit_values
from cluster_infer.parameters import from_unit
from cluster_infer.suites.suite import Layout
from cluster_infer.survey.forward import Forward, make_forward, predict_logs
from cluster_infer.survey.observation import Observation
from cluster_infer.survey.spread import DRAWS, scatter_covariance

__all__ = ["Model", "ObservationWarning", "condition", "log_likelihood", "make_model", "numpyro_model"]

# Haloes are nearly self-similar, so rescaling radii with h all but cancels the emulator's own trend with h,
# and much of what is left is its error. So many times the variance of that trend is added to the errors.
_HUBBLE_DOUBT = 6.0


class ObservationWarning(UserWarning):
    """Bins of an observation were left out, or the suite cannot explain it."""


class PriorDraws(NamedTuple):
    """What the priors predict.

    Attributes:
        normals: ``(DRAWS, parameters)`` unit normals.
        logs: ``(DRAWS, bins)`` the mean log10 stacks at those points.
        doubt: ``(bins, bins)`` covariance of the false trend with h in bins that are rescaled with it.
    """

    normals: np.ndarray
    logs: np.ndarray
    doubt: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Observed stacks, ready to sample. Build it with :func:`make_model`.

    Attributes:
        fit: The goodness of fit, which needs no sampling.
        notes: What was left out or assumed, in words.
        suspect: ``(bins,)`` those that a failed fit test names.
        forward: The used bins, and how the suite would produce them.
        prediction: Draws from the priors.
        logs: ``(bins,)`` the measurements as log10 values.
        noise: ``(bins, bins)`` their covariance.
        density: The likelihood; a pytree.
        guess: The mean and covariance of the posterior's unit normals, if the model were linear.
    """

    fit: FitTest
    notes: tuple[str, ...]
    suspect: np.ndarray
    forward: Forward
    prediction: PriorDraws
    logs: np.ndarray
    noise: np.ndarray
    density: Density
    guess: tuple[np.ndarray, np.ndarray]

    @property
    def layout(self) -> Layout:
        """That of the suite."""
        return self.forward.emulator.layout

    @property
    def free(self) -> np.ndarray:
        """``(parameters,)`` whether each is inferred, and not fixed."""
        return np.ptp(self.density.priors, axis=1) > 0

    def __repr__(self) -> str:
        size = f"{len(self.logs)} bins in {len(self.forward.observations)} stack(s)"
        return "\n".join([str(self.fit), f"Model of {size}; {self.layout.source}", *self.notes])


def _notes(forward: Forward, priors: np.ndarray) -> tuple[str, ...]:
    light, heavy = usual_masses(forward.emulator)
    rare = (x.log_mass for x in forward.observations if not light - 1e-4 <= x.log_mass <= heavy + 1e-4)
    sparse = [
        f"The suite has few haloes near log_mass {x:g}: 96% lie in {light:.2f} to {heavy:.2f}." for x in rare
    ]
    return (*sparse, *prior_notes(forward.emulator.prior, priors), *forward.notes)


def _prior_draws(forward: Forward, normals: np.ndarray, theta: np.ndarray) -> PriorDraws:
    logs, rescaled = predict_logs(forward, theta), forward.geometry.log_radius[:, 1] != 0
    trend = np.zeros((1, len(rescaled)))
    if rescaled.any():
        hubble = np.array(forward.emulator.prior.names) == "HubbleParam"
        trend = rescaled * (logs - predict_logs(forward, np.where(hubble, np.median(theta, axis=0), theta)))
    return PriorDraws(normals, logs, _HUBBLE_DOUBT * trend.T @ trend / len(trend))


def condition(forward: Forward, priors: np.ndarray, prediction: PriorDraws, values: np.ndarray) -> Model:
    """The model of ``(bins,)`` measured ``values``; the other arguments do not depend on them."""
    spread, mean = forward.spread, prediction.logs.mean(0)
    scatter, gaussian = scatter_covariance(spread, spread.scatter), spread.error + spread.systematic
    before = np.atleast_2d(np.cov(prediction.logs.T)) + scatter + gaussian
    logs, noise = linearise(values, forward.noise, forward.fraction, mean, before)

    reference = make_reference(forward, prediction.logs, noise)
    fit, suspect = judge(forward, reference, logs)

    offset, rest = spread.scatter.mean(0), gaussian + noise + prediction.doubt
    density = make_density(
        forward.emulator, forward.geometry, priors, logs - offset, mean - offset, scatter, rest
    )
    normals = prediction.normals - prediction.normals.mean(0)
    slopes = normals.T @ (prediction.logs - mean) / len(normals)
    gain = slopes @ reference.precision
    guess = gain @ (logs - mean), normals.T @ normals / len(normals) - gain @ slopes.T
    return Model(fit, _notes(forward, priors), suspect, forward, prediction, logs, noise, density, guess)


def make_model(
    emulator: Emulator,
    observations: Observation | Sequence[Observation],
    *,
    priors: Mapping[str, Any] | None = None,
    fixed: Mapping[str, float] | None = None,
) -> Model:
    """The likelihood of stacks that share one set of parameters, and the test of whether the suite fits them.

    Args:
        emulator: From ``fit_emulator``, with the observations' definition of mass.
        observations: From ``read_observations`` or ``make_observation``; no halo may be in two of them.
        priors: ``{parameter: NumPyro distribution}`` of physical values, which is cut to the suite's box.
            The others are uniform in the box, as the suite sampled them.
        fixed: ``{parameter: physical value}``.

    Warns:
        ObservationWarning: If the fit test fails, or measured bins lie outside the suite's radii.
    """
    check_emulator(emulator)
    table = prior_table(emulator.prior, priors or {}, fixed or {})
    normals = np.random.default_rng(2).standard_normal((DRAWS, len(table)))
    theta = from_unit(emulator.prior, unit_values(table, normals))
    forward = make_forward(emulator, observations, theta, from_unit(emulator.prior, table[:, [0, -1]].T))
    model = condition(forward, table, _prior_draws(forward, normals, theta), forward.value)
    left_out = [note for note in model.notes if "outside the suite" in note]
    for message in [str(model.fit)] * model.fit.flagged + left_out:
        warnings.warn(message, ObservationWarning, stacklevel=2)
    return model


@jax.jit
def _log_likelihood(density: Density, theta: jax.Array) -> jax.Array:
    return map_points(lambda rows: log_density(density, rows), theta, size=1024)


def log_likelihood(model: Model, theta: Any) -> jax.Array:
    """``(...)`` for ``(..., parameters)`` physical values, without the priors, for samplers of your own.

    Works under ``jit``, ``vmap`` and ``grad`` of ``theta``, where values outside the box give NaN.
    """
    return _log_likelihood(model.density, as_points(model.forward.emulator, theta, 14.0)[0])


def numpyro_model(model: Model) -> dict[str, jax.Array]:
    """A NumPyro model, to sample or to call inside your own. It returns ``{parameter: physical value}``.

    Its one latent site, ``latent``, holds a unit normal for each parameter. Each free parameter is a
    deterministic site under its own name, and the likelihood is the factor ``stacks``.
    """
    import numpyro

    normal = numpyro.distributions.Normal(jnp.zeros(len(model.free))).to_event(1)
    theta = to_theta(model.density, jnp.asarray(numpyro.sample("latent", normal))[None])
    numpyro.factor("stacks", log_density(jax.device_put(model.density), theta)[0])
    return {
        name: numpyro.deterministic(name, theta[0, i]) if model.free[i] else theta[0, i]
        for i, name in enumerate(model.layout.prior.names)
    }
