"""The default generator's further losses, which match conditional means over many batches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gan.networks.parts import Judgement, with_one
from gan.training.guides import Guides

__all__ = ["Errors", "ease_in", "guess_errors", "guidance_loss", "no_errors", "track_errors"]

# Running means of how generated maps differ from real ones, and of the real features that scale this.
Errors = dict[str, Any]
# The weights of the losses. Lasting errors of the spectra count more, so that none is left standing.
_SPECTRA, _LASTING, _FEATURES, _GUESS = 4.0, 4.0, 3.0, 1.0
_FAST, _SLOW = 0.05, 0.003
_EASING_STEPS = 1500


def ease_in(step: jax.Array) -> jax.Array:
    """From 0 to 1. The large errors of a random start would otherwise build up, and cause an overshoot."""
    return jnp.minimum(step.astype(jnp.float32) / _EASING_STEPS, 1)


def no_errors(guides: Guides, features: int) -> Errors:
    """Before the first step, for a discriminator with this many ``features``."""
    terms, powers = guides.trend.shape
    shapes = {"recent": (terms, powers), "lasting": (terms, powers), "features": (terms, features)}
    lengths = {"variance": features, "mean": features, "guess": terms - 1}
    return {
        name: np.full(shape, name == "variance", np.float32) for name, shape in {**shapes, **lengths}.items()
    }


def guess_errors(judgement: Judgement, conditions: jax.Array) -> jax.Array:
    """The ``(batch, conditions)`` squared errors of the discriminator's guess."""
    return ((conditions if judgement.guess is None else judgement.guess) - conditions) ** 2


def guidance_loss(errors: Errors, judgement: Any, excess: jax.Array, conditions: jax.Array) -> jax.Array:
    """A loss with the gradient of the squared errors of conditional means.

    One batch is too small to measure a mean, and squaring its error would also punish diversity. So each
    statistic is multiplied by its running error from earlier batches.
    """
    terms = with_one(conditions)
    spectra = terms @ (errors["recent"] + _LASTING * errors["lasting"]) * excess
    variance = errors["variance"] + 0.1 * errors["variance"].mean()
    features = terms @ (errors["features"] / variance[None]) * judgement.features
    # Conditions should be as easy to read off generated maps as off real ones, and no easier.
    guess = guess_errors(judgement, conditions).mean(0) * jnp.clip(10 * errors["guess"], 0, 1)
    return 12 * _SPECTRA * spectra.mean() + _FEATURES * features.mean() + _GUESS * guess.sum()


def track_errors(errors: Errors, real: Any, fake: Any, excess: jax.Array, conditions: jax.Array) -> Errors:
    terms = with_one(conditions).T / len(conditions)
    power = jnp.clip(terms @ excess, -2, 2)
    latest = {
        "recent": power,
        "lasting": power,
        "features": terms @ (fake.features - real.features),
        "mean": real.features.mean(0),
        "variance": ((real.features - errors["mean"][None]) ** 2).mean(0),
        "guess": (guess_errors(fake, conditions) - guess_errors(real, conditions)).mean(0),
    }
    return {
        name: old + (_SLOW if name == "lasting" else _FAST) * (latest[name] - old)
        for name, old in errors.items()
    }
