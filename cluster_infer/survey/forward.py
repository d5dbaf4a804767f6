"""From parameters to the bins of observed stacks: all that does not depend on the measured values."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import jax
import numpy as np

from cluster_infer.emulator.model import Emulator
from cluster_infer.emulator.predict import map_points
from cluster_infer.survey.geometry import Geometry, locate, log_hubble, typical_logs
from cluster_infer.survey.observation import MAX_BINS, MAX_STACKS, Observation
from cluster_infer.survey.simulate import check_errors
from cluster_infer.survey.spread import DRAWS, Spread, find_spread, measurement_noise

__all__ = ["Forward", "draw_logs", "draw_values", "make_forward", "predict_logs"]


def _describe(observation: Observation, first: int, last: int) -> str:
    radii = " to ".join(f"{observation.radius[i]:.4g}" for i in sorted({first, last}))
    count = f" ({last - first + 1} bins)" * bool(last > first)
    where = f"{observation.profile[first]} at {radii} {observation.radius_unit[first]}{count}"
    return f"{observation.name}, {where}" if observation.name else where


@dataclass(frozen=True, eq=False, repr=False)
class Forward:
    """The used bins of all stacks, in order.

    Attributes:
        reasons: For each stack, why each of its bins is left out, or ``""``.
        noise: ``(bins, bins)`` covariance of the measured linear values.
        fraction: ``(bins,)`` further errors, in proportion to the true values.
    """

    emulator: Emulator
    observations: tuple[Observation, ...]
    reasons: list[np.ndarray]
    geometry: Geometry
    spread: Spread
    noise: np.ndarray
    fraction: np.ndarray

    def column(self, field: str) -> np.ndarray:
        """``(bins,)`` of one of the observations' arrays."""
        pairs = zip(self.observations, self.reasons, strict=True)
        return np.concatenate([getattr(x, field)[reasons == ""] for x, reasons in pairs])

    @property
    def value(self) -> np.ndarray:
        """``(bins,)`` as measured."""
        return self.column("value")

    @property
    def error(self) -> np.ndarray:
        """``(bins,)`` of the measurement."""
        return np.hypot(np.sqrt(np.diag(self.noise)), self.fraction * self.value)

    @property
    def series(self) -> np.ndarray:
        """``(bins,)`` a number for each profile of each stack."""
        profile = self.column("profile")
        return np.append(0, np.cumsum((profile[1:] != profile[:-1]) | (np.diff(self.geometry.stack) != 0)))

    def describe(self, first: int, last: int) -> str:
        """A run of the bins of one profile, in words."""
        stack = self.geometry.stack[first]
        rows = np.flatnonzero(self.reasons[stack] == "")[
            np.array([first, last]) - (self.geometry.stack < stack).sum()
        ]
        return _describe(self.observations[stack], *rows)

    @property
    def notes(self) -> list[str]:
        """The bins left out, and what is assumed."""
        notes = []
        for observation, reasons in zip(self.observations, self.reasons, strict=True):
            keys = list(zip(observation.profile, reasons, strict=True))
            for (_, reason), run in groupby(range(len(keys)), keys.__getitem__):
                if reason and (rows := list(run)):
                    notes.append(f"Left out, {reason}: {_describe(observation, rows[0], rows[-1])}.")
            for unit in {"r200c", "r500c"} & set(observation.radius_unit) - {f"r{observation.mass[1:]}"}:
                notes.append(
                    f"Radii in {unit} assume M200c = 1.44 M500c, since the mass is {observation.mass}."
                )
            if observation.unknown_width and (widest := observation.mass_width):
                notes.append(f"The mass bin's width is not stated, so 0 to {widest:g} dex is allowed for.")
        if any(x.h is None for x in self.observations):
            notes.append("No h is stated, so kpc, Msun and densities count as true values at every trial h.")
        return [*dict.fromkeys(notes), "The model is for z = 0: no evolution with redshift is allowed for."]


def make_forward(
    emulator: Emulator, observations: Observation | Sequence[Observation], theta: np.ndarray, ends: np.ndarray
) -> Forward:
    """For ``(rows, parameters)`` draws of the priors, whose ``(2, parameters)`` limits are ``ends``."""
    check_errors(emulator)
    stacks = tuple(observations) if isinstance(observations, Sequence) else (observations,)
    if not stacks or not all(isinstance(x, Observation) for x in stacks):
        raise TypeError("expected one or more observations from read_observations or make_observation")
    if (bins := sum(len(x.value) for x in stacks)) > MAX_BINS or len(stacks) > MAX_STACKS:
        raise ValueError(
            f"at most {MAX_BINS} bins in {MAX_STACKS} stacks are taken, got {bins} in {len(stacks)}"
        )
    geometry, reasons = locate(emulator.layout, stacks, log_hubble(emulator.layout, ends))
    spread = find_spread(emulator, stacks, geometry, theta)
    noise = measurement_noise(emulator, stacks, [x == "" for x in reasons], spread)
    forward = Forward(emulator, stacks, reasons, geometry, spread, *noise)
    if (exact := np.flatnonzero((forward.value <= 0) & (forward.error == 0))).size:
        where = forward.describe(exact[0], exact[0])
        raise ValueError(f"{where} is at or below zero, which needs an error; use NaN if it is missing")
    return forward


@jax.jit
def _typical(emulator: Emulator, geometry: Geometry, theta: jax.Array) -> jax.Array:
    return map_points(
        lambda rows: typical_logs(emulator, geometry, rows), theta, size=DRAWS // len(geometry.log_mass)
    )


def predict_logs(forward: Forward, theta: np.ndarray) -> np.ndarray:
    """``(rows, bins)`` mean log10 stacks. Up to ``DRAWS`` rows share one compilation."""
    padded = np.resize(theta, (max(DRAWS, len(theta)), theta.shape[1]))
    typical = np.asarray(_typical(forward.emulator, forward.geometry, padded), float)
    return typical[: len(theta)] + forward.spread.scatter.mean(0)


def _normal(rng: np.random.Generator, covariance: np.ndarray, rows: int) -> np.ndarray:
    std = np.sqrt(np.diag(covariance)) + 1e-150
    return std * rng.multivariate_normal(0 * std, covariance / np.outer(std, std), rows, method="eigh")


def draw_logs(rng: np.random.Generator, forward: Forward, theta: np.ndarray) -> np.ndarray:
    """``(rows, bins)`` log10 of random stacks, before measurement noise."""
    spread = forward.spread
    scatter = spread.scatter[rng.integers(DRAWS, size=len(theta))] - spread.scatter.mean(0)
    return predict_logs(forward, theta) + scatter + _normal(rng, spread.error + spread.systematic, len(theta))


def draw_values(rng: np.random.Generator, forward: Forward, theta: np.ndarray) -> np.ndarray:
    """``(rows, bins)`` random measurements."""
    values = 10 ** draw_logs(rng, forward, theta)
    return values * (1 + forward.fraction * rng.standard_normal(values.shape)) + _normal(
        rng, forward.noise, len(theta)
    )
