"""Could the suite have produced this observation, at any parameters that the priors allow?"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from cluster_infer.survey.forward import Forward
from cluster_infer.survey.spread import scatter_covariance

__all__ = ["FitTest", "Reference", "judge", "make_reference"]

_FLAGGED, _DOUBTFUL = 0.01, 0.05
_MOST_RUNS, _SUSPECT = 8, 4.0  # Runs of bins are named while they are off by so many standard deviations.


@dataclass(frozen=True)
class FitTest:
    """The goodness of fit.

    Attributes:
        probability: The share of the suite's simulated observations that fit as badly, or worse.
        flagged: Whether that is under 1%, or a mass lies beyond the suite's. If so, do not use the posterior.
        reasons: If that is under 5%, the bins at fault, worst first, in words.
    """

    probability: float
    flagged: bool
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        chance = f"probability {self.probability:.2g}"
        if self.flagged:
            verdict = (
                f"FLAGGED: the suite cannot explain this observation ({chance}). Do not use the posterior."
            )
        else:
            verdict = f"Fit test passed{', but only just' * bool(self.reasons)}: {chance}."
        return "\n  ".join([verdict, *self.reasons])


class Checks(NamedTuple):
    """The mistakes that the test looks for, besides a large χ².

    Attributes:
        mean: ``(bins,)`` log10 values that the priors predict.
        groups: ``(bins, types)`` which bins belong to each profile type, whose level may be off.
        swaps: For each two types, the ``(bins,)`` order that exchanges them wherever they share a radius.
    """

    mean: np.ndarray
    groups: np.ndarray
    swaps: dict[tuple[str, str], np.ndarray]


class Reference(NamedTuple):
    """The ``(bins, bins)`` precision around the mean, and the statistics of simulated observations."""

    checks: Checks
    precision: np.ndarray
    statistics: np.ndarray


def _checks(forward: Forward, mean: np.ndarray) -> Checks:
    profile, geometry, swaps = forward.column("profile"), forward.geometry, {}
    radius = geometry.log_radius[:, 0] + 100 * geometry.stack
    for pair in itertools.combinations(np.unique(profile).tolist(), 2):
        a, b = (np.flatnonzero(profile == name) for name in pair)
        _, i, j = np.intersect1d(radius[a].round(3), radius[b].round(3), return_indices=True)
        if len(i):
            swaps[pair] = order = np.arange(len(mean))
            order[a[i]], order[b[j]] = b[j], a[i]
    return Checks(mean, 1.0 * (geometry.first[:, None] == np.unique(geometry.first)), swaps)


def _inverse(covariance: np.ndarray) -> np.ndarray:
    return cho_solve(cho_factor(covariance), np.eye(len(covariance)))


def _swap_gains(checks: Checks, precision: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """``(rows, 1 + swaps)`` the log of the factor by which χ² falls with no swap, and with each."""
    tables = (logs[:, order] - checks.mean for order in (np.arange(len(precision)), *checks.swaps.values()))
    misfits = np.column_stack([np.log(4 + np.sum(x @ precision * x, axis=1)) for x in tables])
    return misfits[:, :1] - misfits


def _statistics(checks: Checks, precision: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """χ²; the best gain from a swap; each type's level given the rest, against the misfit that remains."""
    offsets, groups = logs - checks.mean, checks.groups
    pulled = offsets @ precision
    chi2 = np.sum(pulled * offsets, axis=1, keepdims=True)
    levels = (pulled @ groups) ** 2 / np.diag(groups.T @ precision @ groups)
    gain = _swap_gains(checks, precision, logs).max(1, keepdims=True)
    return np.hstack([chi2, gain, levels / (len(precision) + chi2 - levels)])


def make_reference(forward: Forward, predicted: np.ndarray, noise: np.ndarray) -> Reference:
    """Simulate the test, given ``(DRAWS, bins)`` mean stacks of the priors and the log values' ``noise``.

    Each fold of haloes is judged by the covariance of the others, since a new halo had no part in it either.
    """
    spread, checks = forward.spread, _checks(forward, predicted.mean(0))
    gaussian = spread.error + spread.systematic + noise
    common = np.atleast_2d(np.cov(predicted.T)) + gaussian
    errors = np.random.default_rng(1).standard_normal(predicted.shape) @ np.linalg.cholesky(gaussian).T
    statistics = [
        _statistics(
            checks, _inverse(common + scatter_covariance(spread, np.delete(spread.folds, i, 0))), logs
        )
        for i, logs in enumerate((predicted + errors).reshape(spread.folds.shape) + spread.folds)
    ]
    precision = _inverse(common + scatter_covariance(spread, spread.scatter))
    return Reference(checks, precision, np.vstack(statistics))


def _probability(reference: Reference, logs: np.ndarray) -> float:
    """The chance that the most extreme of the statistics is as extreme as it is for ``(bins,)`` logs."""
    table = np.vstack([_statistics(reference.checks, reference.precision, logs[None]), reference.statistics])
    counts = np.array([len(x) - np.searchsorted(np.sort(x), x) for x in table.T], float)
    # The levels together get the same chance of a false alarm as each of the other two statistics.
    counts[2:] *= len(counts) - 2
    rarest = counts.min(0)
    return float(np.mean(rarest <= rarest[0]))


def _suspect_runs(
    reference: Reference, offsets: np.ndarray, series: np.ndarray
) -> list[tuple[int, int, float]]:
    """Runs of neighbouring bins that the rest cannot explain: the first, the last and their offset in dex.

    ``series`` numbers the profile of each bin; a run stays within one.
    """
    precision, size = reference.precision, len(offsets)
    runs: list[tuple[int, int, float]] = []
    allowed = np.triu(series[:, None] == series[None])
    while len(runs) < _MOST_RUNS and allowed.any():
        pulls = np.append(0, np.cumsum(precision @ offsets))
        sums = np.pad(precision.cumsum(0).cumsum(1), (1, 0))
        weight = np.diag(sums)[None, 1:] + np.diag(sums)[:-1, None] - 2 * sums[:-1, 1:]
        pull = pulls[None, 1:] - pulls[:-1, None]
        score = np.where(allowed & (weight > 0), pull**2 / np.maximum(weight, 1e-300), -1)
        first, last = divmod(int(score.argmax()), size)
        if runs and score[first, last] < _SUSPECT**2:
            break
        runs.append((first, last, pull[first, last] / weight[first, last]))
        # Without those bins, look again.
        run = slice(first, last + 1)
        precision = precision - precision[:, run] @ np.linalg.solve(precision[run, run], precision[run])
        allowed[: last + 1, first:] = False
    return runs


def judge(forward: Forward, reference: Reference, logs: np.ndarray) -> tuple[FitTest, np.ndarray]:
    """The test of ``(bins,)`` measured logs, and which bins it suspects."""
    checks, known = reference.checks, forward.emulator.scatter.log_mass
    probability, suspect = _probability(reference, logs), np.zeros(len(logs), bool)
    reasons = [
        f"log_mass {x.log_mass:g} is beyond the suite's {known[0]:.2f} to {known[-1]:.2f}"
        for x in forward.observations
        if not known[0] - 1e-4 <= x.log_mass <= known[-1] + 1e-4
    ]
    flagged = bool(reasons) or probability < _FLAGGED
    if probability < _DOUBTFUL:
        best = _swap_gains(checks, reference.precision, logs[None])[0].argmax()
        pair = list(checks.swaps)[best - 1] if best else None
        if pair and _probability(reference, logs[checks.swaps[pair]]) > max(_FLAGGED, 10 * probability):
            reasons.append(f"{pair[0]} and {pair[1]} fit if they are swapped")
        for first, last, offset in _suspect_runs(reference, logs - checks.mean, forward.series):
            suspect[first : last + 1] = True
            size = f"{abs(offset):.2g} dex" if (forward.value[first : last + 1] > 0).all() else "far"
            reasons.append(f"{forward.describe(first, last)}: {size} too {'high' if offset > 0 else 'low'}")
    return FitTest(probability, flagged, tuple(reasons)), suspect
