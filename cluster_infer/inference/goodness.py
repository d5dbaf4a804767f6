"""Could the suite have produced this observation, at any parameters that the priors allow?"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from cluster_infer.survey.spread import Spread, scatter_covariance

__all__ = ["LEVEL", "FitTest", "Reference", "fit_probability", "make_reference", "suspect_runs"]

LEVEL = 0.01
_MOST_RUNS, _SUSPECT = 8, 4.0  # Runs of bins are named while they are off by so many standard deviations.


@dataclass(frozen=True)
class FitTest:
    """The goodness of fit.

    Attributes:
        probability: The share of the suite's simulated observations that fit as badly, or worse.
        flagged: Whether that is under 1%, or a mass lies beyond the suite's. If so, do not use the posterior.
        reasons: If flagged, the bins at fault, worst first, in words.
    """

    probability: float
    flagged: bool
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        if not self.flagged:
            return f"Fit test passed: probability {self.probability:.2g}."
        verdict = (
            f"FLAGGED: the suite cannot explain this observation (fit probability {self.probability:.2g})."
        )
        return "\n  ".join([f"{verdict} Do not use the posterior.", *self.reasons])


class Reference(NamedTuple):
    """What an observation is compared with.

    Attributes:
        precision: ``(bins, bins)`` of its offset from the prior's mean prediction.
        groups: ``(bins, groups)`` which bins belong to each profile type.
        statistics: ``(draws, 1 + groups)`` of simulated observations.
    """

    precision: np.ndarray
    groups: np.ndarray
    statistics: np.ndarray


def _inverse(covariance: np.ndarray) -> np.ndarray:
    return cho_solve(cho_factor(covariance), np.eye(len(covariance)))


def _statistics(offsets: np.ndarray, precision: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """χ², then each type's level against what the rest predicts, in units of the misfit that remains."""
    pulled = offsets @ precision
    chi2 = np.sum(pulled * offsets, axis=1, keepdims=True)
    levels = (pulled @ groups) ** 2 / np.diag(groups.T @ precision @ groups)
    return np.hstack([chi2, levels / (len(precision) + chi2 - levels)])


def make_reference(spread: Spread, typical: np.ndarray, noise: np.ndarray, groups: np.ndarray) -> Reference:
    """Simulate the test, given ``(DRAWS, bins)`` typical haloes of the prior and the log values' ``noise``.

    Each fold of haloes is judged by the covariance of the others, since a new halo had no part in it either.
    """
    typical, gaussian = typical - typical.mean(0), spread.error + spread.systematic + noise
    common = typical.T @ typical / len(typical) + gaussian
    errors = np.random.default_rng(1).standard_normal(typical.shape) @ np.linalg.cholesky(gaussian).T
    offsets = (typical + errors).reshape(spread.folds.shape) + spread.folds
    statistics = [
        _statistics(x, _inverse(common + scatter_covariance(spread, np.delete(spread.folds, i, 0))), groups)
        for i, x in enumerate(offsets)
    ]
    return Reference(
        _inverse(common + scatter_covariance(spread, spread.scatter)), groups, np.vstack(statistics)
    )


def fit_probability(reference: Reference, offsets: np.ndarray) -> float:
    """The chance that the most extreme of the statistics is as extreme as it is for ``(bins,)`` offsets."""
    table = np.vstack(
        [_statistics(offsets[None], reference.precision, reference.groups), reference.statistics]
    )
    counts = np.array([len(x) - np.searchsorted(np.sort(x), x) for x in table.T], float)
    # Half of the test's chance of a false alarm goes to χ², and half to the levels.
    counts[1:] *= len(counts) - 1
    rarest = counts.min(0)
    return float(np.mean(rarest <= rarest[0]))


def suspect_runs(
    reference: Reference, offsets: np.ndarray, series: np.ndarray
) -> list[tuple[int, int, float]]:
    """Runs of neighbouring bins that the rest cannot explain: the first, the last and their offset in dex.

    ``series`` numbers the profile of each bin; a run stays within one.
    """
    precision, size, runs = reference.precision, len(offsets), []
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
