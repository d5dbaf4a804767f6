"""Fit the emulator to a suite."""

import operator

import jax
import numpy as np

from cluster_infer.common.devices import map_threads, share_cores
from cluster_infer.emulator.kernel import emulator_inputs, find_pairs
from cluster_infer.emulator.model import Emulator
from cluster_infer.emulator.per_bin import fit_bin
from cluster_infer.emulator.scales import Design, pad_design
from cluster_infer.emulator.scatter import collect_scatter
from cluster_infer.emulator.shared import fit_outputs
from cluster_infer.suites.suite import Suite, log_profiles

__all__ = ["check_recipe", "fit_emulator"]

# An exact process costs n³ in time, and n² in memory for each output.
MAX_HALOES, MAX_BINS, MAX_ENTRIES = 5000, 2000, 500_000_000
_MIN_VALUES, _MIN_ISLANDS = 10, 4
_FLOAT32_DEX = 30


def check_recipe(recipe: str) -> None:
    """Raise unless ``recipe`` names one of the two."""
    if recipe not in ("default", "paper"):
        raise ValueError(f"recipe must be 'default' or 'paper', got {recipe!r}")


def _check(suite: Suite) -> None:
    layout = suite.layout
    if len(suite) > MAX_HALOES or layout.bins > MAX_BINS or len(suite) ** 2 * len(layout.names) > MAX_ENTRIES:
        raise ValueError(
            f"the emulator takes at most {MAX_HALOES} haloes, {MAX_BINS} bins and {MAX_ENTRIES:.0e} for "
            f"haloes² x outputs; got {len(suite)} haloes, {layout.bins} bins and {len(layout.names)} outputs"
        )
    for name in layout.names:
        counts = np.isfinite(suite.profiles[name]).sum(0)
        if counts.min() < _MIN_VALUES:
            raise ValueError(
                f"bin {counts.argmin()} of {name} has {counts.min()} values; a fit needs {_MIN_VALUES}"
            )
    if (islands := len(np.unique(suite.islands))) < _MIN_ISLANDS:
        raise ValueError(
            f"shared seeds and parameters link the haloes into {islands} island(s); "
            f"measuring the scatter needs {_MIN_ISLANDS}"
        )


def fit_emulator(
    suite: Suite,
    *,
    recipe: str = "default",
    paired: bool = True,
    capacity: int | None = None,
    progress: bool = False,
) -> Emulator:
    """Fit Gaussian processes over the parameters and mass to every bin of a suite.

    The result is deterministic. ``docs/methods.md`` has the method.

    Args:
        suite: At most 5,000 haloes and 2,000 bins. Missing values are allowed.
        recipe: ``"default"``: the bins of an output share their length scales. ``"paper"``: CARPoolGP's
            process for each bin, to reproduce the paper; it is far slower, and gives a mean without errors.
        paired: Whether haloes with one seed share their noise. Turn it off to see what pairing gains.
        capacity: Compile as for so many haloes. Fits of the default recipe with one capacity share their
            compiled code, whatever their sizes; the result changes no more than if rows are reordered.
        progress: Whether to show a bar.
    """
    check_recipe(recipe)
    _check(suite)
    if capacity is not None and not len(suite) <= operator.index(capacity) <= MAX_HALOES:
        raise ValueError(f"capacity must be from the {len(suite)} haloes to {MAX_HALOES}, got {capacity}")
    layout, logs = suite.layout, log_profiles(suite)
    inputs = emulator_inputs(suite.prior, suite.theta, suite.log_mass)
    design = Design(inputs, find_pairs(suite.seeds if paired else np.arange(len(suite))))
    sizes = [1] * layout.bins if recipe == "paper" else list(map(len, layout.radii))
    with share_cores(len(sizes)):
        if recipe == "paper":
            groups = map_threads(
                lambda x: fit_bin(design, x), list(logs.T), "Fitting each bin", progress=progress
            )
            fitted, scatter = [(group, None) for group in groups], None
        else:
            design = pad_design(design, capacity) if capacity else design
            tables = [logs[:, bins] for bins in layout.slices.values()]
            outputs = fit_outputs(design, tables, suite.islands, progress)
            fitted = [output[:2] for output in outputs]  # type: ignore[misc]
            scatter = collect_scatter(suite.log_mass, [output[2] for output in outputs])

    dtype = jax.dtypes.canonicalize_dtype(float)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves, dtype=dtype), *fitted)
    inputs, scatter = jax.tree.map(lambda x: x.astype(dtype), (inputs, scatter))
    slots = np.concatenate([i * max(sizes) + np.arange(size) for i, size in enumerate(sizes)], dtype=np.int32)
    extreme = any(
        (np.abs(np.nanmedian(logs[:, bins], axis=0)) > _FLOAT32_DEX).any()
        for name, bins in layout.slices.items()
        if name not in layout.signed
    )
    return Emulator(inputs, slots, stacked[0], stacked[1], scatter, layout, extreme)
