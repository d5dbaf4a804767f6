"""The stacks that a joint posterior predicts, beside the measured ones."""

from typing import NamedTuple

import numpy as np

from cluster_infer.inference.model import Model
from cluster_infer.inference.samples import Samples
from cluster_infer.survey.forward import draw_logs
from cluster_infer.survey.spread import DRAWS

__all__ = ["Predictive", "predictive"]

_LEVELS = (0.025, 0.16, 0.5, 0.84, 0.975)


class Predictive(NamedTuple):
    """Over the model's used bins.

    Attributes:
        bands: ``(5, bins)`` the 2.5, 16, 50, 84 and 97.5 percentiles of new stacks, before measurement noise.
        pull: ``(bins,)`` the measurement's offset from the median, in standard deviations with that noise.
    """

    bands: np.ndarray
    pull: np.ndarray


def predictive(model: Model, samples: Samples) -> Predictive:
    """Simulate the model's stacks at the sampled parameters."""
    rng, theta = np.random.default_rng(0), samples.theta.reshape(-1, len(samples.free))
    logs = draw_logs(rng, model.forward, rng.choice(theta, DRAWS))
    bands = np.quantile(logs, _LEVELS, axis=0)
    return Predictive(10**bands, (model.logs - bands[2]) / np.sqrt(logs.var(0) + np.diag(model.noise)))
