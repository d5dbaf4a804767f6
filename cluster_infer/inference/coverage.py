"""Do joint posteriors hold the truth as often as they say?"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from cluster_infer.common.devices import host_rng
from cluster_infer.common.progress import track
from cluster_infer.inference.likelihood import to_theta
from cluster_infer.inference.model import Model, condition
from cluster_infer.inference.nuts import sample_posterior
from cluster_infer.inference.samples import Samples
from cluster_infer.parameters import check_theta, to_coordinate
from cluster_infer.suites.suite import Layout
from cluster_infer.survey.forward import draw_values

__all__ = ["Coverage", "calibrate", "check_coverage"]

_LEVELS = np.linspace(0, 1, 41)


class Coverage(NamedTuple):
    """Tests of many posteriors against their truths. A probability near zero is a failure.

    A posterior that returns its prior passes them all, so read them with its contraction.

    Attributes:
        names: The free parameters.
        ranks: ``(cases, free)`` share of draws below the truth; uniform if calibrated.
        rank_probability: ``(free,)`` of that uniformity, by Kolmogorov and Smirnov's test.
        levels: ``(levels,)`` stated probabilities.
        marginal: ``(levels, free)`` share of central intervals that hold the truth.
        joint: ``(levels,)`` share of regions around random points that hold it (TARP; Lemos et al. 2023).
        joint_probability: Of the same test, for the joint coverage.
        band: 95% of calibrated ``joint`` curves stay within this distance of ``levels`` throughout.
        layout: That of the suite.
    """

    names: list[str]
    ranks: np.ndarray
    rank_probability: np.ndarray
    levels: np.ndarray
    marginal: np.ndarray
    joint: np.ndarray
    joint_probability: float
    band: float
    layout: Layout


def check_coverage(key: jax.Array, samples: Sequence[Samples], theta: ArrayLike) -> Coverage:
    """Test posteriors of independent observations against ``(cases, parameters)`` true physical values."""
    if len(samples) < 2 or any(x.names != samples[0].names for x in samples):
        raise ValueError("coverage needs two or more posteriors, all with the same free parameters")
    # Key 0 alone would repeat NumPy's seed 0, and so put the random points on truths that were drawn with it.
    first, rng = samples[0], host_rng(key, 1)
    if np.shape(theta) != (shape := (len(samples), len(first.free))):
        raise ValueError(f"theta must have shape {shape}, a row for each posterior, got {np.shape(theta)}")
    check_theta(first.layout.prior, theta)
    truths = to_coordinate(first.layout.prior, np.asarray(theta))[:, first.free] / first.prior_std
    tables = [x.coordinates / first.prior_std for x in samples]
    pooled = np.concatenate(tables)
    points = rng.uniform(pooled.min(0), pooled.max(0), truths.shape)

    def rank(draws: np.ndarray, truth: Any) -> np.ndarray:
        """The random fraction makes it exactly uniform for any number of draws."""
        return ((draws < truth).sum(0) + rng.random(np.shape(truth))) / (len(draws) + 1)

    ranks = np.array(list(map(rank, tables, truths)))
    distances = [((table - point) ** 2).sum(1) for table, point in zip(tables, points, strict=True)]
    regions = np.array(list(map(rank, distances, ((truths - points) ** 2).sum(1))))
    return Coverage(
        names=first.names,
        ranks=ranks,
        rank_probability=stats.kstest(ranks, "uniform").pvalue,
        levels=_LEVELS,
        marginal=(abs(2 * ranks - 1) <= _LEVELS[:, None, None]).mean(1),
        joint=(regions <= _LEVELS[:, None]).mean(1),
        joint_probability=float(stats.kstest(regions, "uniform").pvalue),
        band=float(stats.kstwo.ppf(0.95, len(samples))),
        layout=first.layout,
    )


def calibrate(key: jax.Array, model: Model, count: int = 50, *, progress: bool = False) -> Coverage:
    """Simulate ``count`` observations like this one from its priors, sample each, and check the coverage.

    They have its radii, errors and stacks. This tests the likelihood and the sampler within the suite, and
    cannot tell whether the suite describes the sky.
    """
    if count < 2:
        raise ValueError(f"coverage needs a count of two or more observations, got {count}")
    key_truths, key_points, *keys = jax.random.split(key, count + 2)
    rng = host_rng(key_truths)
    theta = to_theta(model.density, rng.standard_normal((count, len(model.free))))
    cases = zip(keys, draw_values(rng, model.forward, theta), strict=True)
    samples = [
        sample_posterior(
            own,
            condition(model.forward, model.density.priors, model.prediction, values),
            chains=2,
            draws=200,
            ess=120,
        )
        for own, values in track(cases, "Calibrating", show=progress, total=count)
    ]
    return check_coverage(key_points, samples, theta)
