"""The search for the length scales and noise correlation that a group of bins shares."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize
from tinygp.noise import Dense

from cluster_infer.emulator.kernel import ProfileKernel, paired_noise
from cluster_infer.emulator.likelihood import gaussian_terms

__all__ = [
    "Design",
    "Scales",
    "build_covariance",
    "initial_scales",
    "pad_design",
    "pad_rows",
    "search_scales",
]

_COLUMNS = 16  # Principal components that the likelihood sees.
_INDEPENDENT_COLUMNS = 3.0  # How many independent data sets one output is counted as.
_BEND_WIDTH, _SLOPE_WIDTH = 0.7, 0.1  # Standard deviations of the priors.
_MAX_LOG_AMPLITUDE = 7.0  # Signal over noise variance; keeps the float32 Cholesky factor finite.
_CONVERGED = 4.0  # Gain in log likelihood over two iterations under which the search ends.
_CURVATURE = 40.0  # L-BFGS-B's first step is the gradient itself: dividing by this keeps it short.


class Design(NamedTuple):
    """``(n, inputs)`` training inputs, their ``(pairs, 2)`` paired rows, and any ``(n,)`` mask of padding."""

    inputs: Any
    pairs: Any
    spare: Any = None


def pad_rows(table: np.ndarray, rows: int) -> np.ndarray:
    """Add zeros along the first axis, up to so many ``rows``."""
    return np.pad(table, [(0, rows - len(table))] + [(0, 0)] * (table.ndim - 1))


def pad_design(design: Design, capacity: int) -> Design:
    """The shapes of any design of up to ``capacity`` haloes; the added pairs point at a spare row."""
    added = capacity - len(design.pairs) % capacity
    pairs = np.pad(design.pairs, ((0, added), (0, 0)), constant_values=capacity)
    return Design(pad_rows(design.inputs, capacity + 1), pairs, np.arange(capacity + 1) >= len(design.inputs))


class Scales(NamedTuple):
    """Unconstrained hyperparameters, for noise of unit variance; each is an array.

    Attributes:
        log_amplitude: ``(1,)``; with ``log_rate`` and ``bend``, see ``ProfileKernel``.
        noise_slope: ``(inputs,)`` gradient of the log of the noise.
        log_decay: ``(1,)`` log of the pair correlation's decay with mean distance per input.
    """

    log_amplitude: Any
    log_rate: Any
    bend: Any
    noise_slope: Any
    log_decay: Any


def initial_scales(inputs: int) -> Scales:
    """A start at which the box is about one length scale across."""
    log_rate = np.append(np.full(inputs - 1, -0.5 * np.log(inputs)), -0.3)
    return Scales(np.array([1.5]), log_rate, np.zeros(inputs), np.zeros(inputs), np.array([1.0]))


def build_covariance(scales: Scales, design: Design, std: jax.Array) -> tuple[ProfileKernel, Dense]:
    """The kernel and the noise, given each halo's ``(n,)`` relative noise ``std``."""
    amplitude, inputs = jnp.exp(scales.log_amplitude[0]), design.inputs
    kernel = ProfileKernel(amplitude, jnp.exp(scales.log_rate), scales.bend, jnp.ones_like(amplitude))
    std = std * jnp.exp(jnp.matmul(inputs, scales.noise_slope, precision="highest"))
    decay = jnp.broadcast_to(jnp.exp(scales.log_decay) / inputs.shape[1], inputs.shape[1:])
    return kernel, paired_noise(inputs, design.pairs, std, decay)


def _unflatten(vector: Any) -> Scales:
    rate, bend, slope = vector[1:-1].reshape(3, -1)
    return Scales(vector[:1], rate, bend, slope, vector[-1:])


@jax.jit
@jax.value_and_grad
def _misfit(
    vector: jax.Array, design: Design, std: jax.Array, targets: jax.Array, votes: jax.Array
) -> jax.Array:
    """Minus the log likelihood, with each column's variance profiled out and its term weighted by a vote."""
    kernel, noise = build_covariance(_unflatten(vector), design, std)
    covariance, haloes = noise + kernel.matrix(design.inputs, design.inputs), len(std)
    if (spare := design.spare) is not None:
        covariance = jnp.where(spare[:, None] | spare[None, :], jnp.eye(haloes, dtype=std.dtype), covariance)
        haloes -= spare.sum(dtype=std.dtype)
    quadratic, log_determinant = gaussian_terms(covariance, targets)
    return 0.5 * jnp.sum(votes * (haloes * jnp.log(quadratic / haloes + 1e-12) + log_determinant))


def _penalty(vector: np.ndarray, centre: np.ndarray, width: float) -> tuple[float, np.ndarray]:
    """Minus the log prior, and its gradient. Mass, the last input, has free rate and slope."""
    scales = _unflatten(vector)
    rate = scales.log_rate[:-1] - centre[:-1]
    offsets = Scales(
        [0], np.append(rate - rate.mean(), 0), scales.bend, np.append(scales.noise_slope[:-1], 0), [0]
    )
    widths = Scales(1, width, _BEND_WIDTH, _SLOPE_WIDTH, 1)
    gradient = np.concatenate([np.divide(x, w**2) for x, w in zip(offsets, widths, strict=True)])
    return 0.5 * gradient @ np.concatenate(offsets), gradient


def search_scales(
    design: Design, std: np.ndarray, table: np.ndarray, start: Scales, *, width: float, outputs: int = 1
) -> Scales:
    """Maximise the posterior of the scales, by L-BFGS on the leading principal components of ``table``.

    Args:
        design: The training inputs, which may be padded.
        std: ``(n,)`` relative noise of each halo.
        table: ``(n, bins)`` detrended values, in units of each bin's scatter.
        start: The first guess. Its log rates, shrunk a little, centre their normal prior.
        width: That prior's standard deviation.
        outputs: How many outputs share the table.
    """
    vectors, singular, _ = np.linalg.svd(table, full_matrices=False)
    spare = (0, max(0, _COLUMNS - len(singular)))
    targets = np.pad(vectors[:, :_COLUMNS] * len(table) ** 0.5, ((0, 0), spare))
    votes = np.pad(np.sqrt(singular * (singular > 1e-6 * singular[0]))[:_COLUMNS], spare)
    if not votes.any():
        return start
    votes *= min(_INDEPENDENT_COLUMNS * outputs**0.6, votes.sum() / votes[0]) / votes.sum()
    std, targets = (pad_rows(x, len(design.inputs)) for x in (std, targets))
    data = (
        design._replace(inputs=design.inputs.astype("f4")),
        *(x.astype("f4") for x in (std, targets, votes)),
    )

    # Steps in proportion to each hyperparameter's usual uncertainty make the problem nearly round.
    sizes = [len(x) for x in start]
    step = np.repeat(Scales(1.0, 1.0, 1.5, 0.2, 0.7), sizes)
    limits = Scales((-7, _MAX_LOG_AMPLITUDE), (-7, 3), (-2, 2), (-1.5, 1.5), (-4, 5))
    bounds = np.repeat(limits, sizes, axis=0) / step[:, None]
    history: list[float] = []

    def objective(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        misfit, gradient = map(np.asarray, _misfit((scaled * step).astype("f4"), *data))
        penalty, pull = _penalty(scaled * step, 0.7 * start.log_rate, width)
        if not np.isfinite(misfit) or not np.isfinite(gradient).all():
            return 1e10, np.zeros_like(scaled)  # The line search steps back.
        return (float(misfit) + penalty) / _CURVATURE, (gradient + pull) * step / _CURVATURE

    def stop_when_flat(intermediate_result: Any) -> None:
        history.append(intermediate_result.fun * _CURVATURE)
        if len(history) > 2 and history[-3] - history[-1] < _CONVERGED:
            raise StopIteration

    found = minimize(
        objective,
        np.concatenate(start) / step,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        callback=stop_when_flat,
        options={"maxiter": 60, "maxls": 8},
    )
    return _unflatten(found.x * step)
