"""The stacks that a network learns from: simulated once, then measured and masked anew for each step."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cluster_infer.common.progress import track
from cluster_infer.emulator.model import Emulator
from cluster_infer.inference.features import Scaling, compress, noisy_logs
from cluster_infer.parameters import from_unit
from cluster_infer.suites.suite import MASS_RANGE, Layout
from cluster_infer.survey.simulate import measure, normals_needed, simulate_logs
from cluster_infer.survey.survey import Survey

__all__ = [
    "BANK",
    "Banks",
    "Stacks",
    "draw_banks",
    "jitter_size",
    "observe",
    "simulate_stacks",
    "usual_masses",
]

BANK = 4096
_ANY_MASS = 0.05  # Share of stacks drawn from the whole range of masses, and not the suite's.
_GAPPY = 0.4  # Share of stacks with missing bins.
# White noise on the input, in spreads, for one halo. A few hundred haloes cannot show which combinations of
# 148 bins are truly quiet; this keeps the network from relying on those that only seem so.
_JITTER, _JITTER_LEFT = 0.3, 0.1


class Stacks(NamedTuple):
    """Rows of unit-cube parameters, and of log10 stacks before any measurement error."""

    unit: Any
    log_mass: Any
    n_halos: Any
    logs: Any


class Banks(NamedTuple):
    """``BANK`` rows each of unit normals and of observed bins; picking a row is cheaper than drawing one."""

    errors: Any
    jitter: Any
    observed: Any


def usual_masses(emulator: Emulator) -> np.ndarray:
    """The range of log masses that holds all but the stray haloes of the suite."""
    return np.quantile(emulator.scatter.log_mass, [0.02, 0.98])


def simulate_stacks(
    key: jax.Array, rng: np.random.Generator, emulator: Emulator, survey: Survey, count: int, progress: bool
) -> Stacks:
    """Draw parameters from the prior, masses mostly from the suite's range, and 1/√N uniformly."""
    blocks = -(-count // BANK)
    shape = (blocks, BANK)
    unit = rng.random((*shape, len(emulator.prior.names)))
    lightest, heaviest = usual_masses(emulator)
    usual = rng.uniform(lightest, heaviest, shape)
    log_mass = np.where(rng.random(shape) < _ANY_MASS, rng.uniform(*MASS_RANGE, shape), usual)
    n_halos = np.round(np.clip(rng.uniform(-0.1, 1.15, shape), 0.003, 1) ** -2)
    exact = dataclasses.replace(survey, noise=0.0, absolute_noise=0.0, floor=0.0, calibration=0.0)
    emulator, keys = jax.device_put(emulator), jax.random.split(key, blocks)
    logs = [
        np.asarray(
            simulate_logs(
                keys[i], emulator, exact, from_unit(emulator.prior, unit[i]), log_mass[i], n_halos[i]
            )[0]
        )
        for i in track(range(blocks), "Simulating stacks", show=progress)
    ]
    return Stacks(*(np.concatenate(x, dtype="f4")[:count] for x in (unit, log_mass, n_halos, logs)))


def _draw_gaps(rng: np.random.Generator, layout: Layout) -> np.ndarray:
    """Patterns of observed bins: types left out, inner and outer cuts, and scattered gaps, in any mix."""

    def sometimes(chance: float) -> np.ndarray:
        return rng.random((BANK, 1)) * (rng.random((BANK, 1)) < chance)

    def cuts() -> np.ndarray:
        return np.sort(rng.uniform([-0.7, 0.3], [0.7, 1.7], (BANK, 2)), axis=1)

    type_loss, bin_loss = 0.8 * sometimes(0.6), 0.9 * sometimes(0.4) ** 2
    shared, share_cuts = cuts(), rng.random((BANK, 1)) < 0.5
    kept = []
    for radii in layout.radii:
        place = (np.arange(len(radii)) + 0.5) / len(radii)
        inner, outer = np.split(np.where(share_cuts, shared, cuts()), 2, axis=1)
        present = (rng.random((BANK, 1)) >= type_loss) & (rng.random((BANK, len(radii))) >= bin_loss)
        kept.append(present & (place >= inner) & (place <= outer))
    return np.concatenate(kept, axis=1) | (rng.random((BANK, 1)) > _GAPPY)


def draw_banks(rng: np.random.Generator, layout: Layout) -> Banks:
    """Draw the random numbers that training reuses."""
    errors, jitter = (
        rng.standard_normal((BANK, size), "f4") for size in (normals_needed(layout), layout.bins)
    )
    return Banks(errors, jitter, _draw_gaps(rng, layout))


def jitter_size(n_halos: Any) -> Any:
    """The white noise on a training stack, in units of each bin's spread over the prior."""
    return _JITTER * (_JITTER_LEFT + (1 - _JITTER_LEFT) / n_halos) ** 0.5


def observe(layout: Layout, survey: Survey, scaling: Scaling, stacks: Stacks, draws: Banks) -> jax.Array:
    """``(rows, bins)`` compressed stacks with the errors and gaps of ``draws``, one row for each."""
    logs = stacks.logs + jitter_size(stacks.n_halos)[:, None] * scaling.spread[None, :] * draws.jitter
    logs = noisy_logs(*measure(draws.errors, layout, survey, logs))
    return compress(scaling, jnp.where(draws.observed, logs, jnp.nan), stacks.log_mass).astype("f4")
