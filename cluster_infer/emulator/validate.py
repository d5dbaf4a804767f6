"""Cross-validate the emulator by island."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cluster_infer.common.progress import track
from cluster_infer.emulator.fit import fit_emulator
from cluster_infer.emulator.model import Emulator
from cluster_infer.emulator.predict import Prediction, predict
from cluster_infer.suites.suite import Suite, island_folds, log_profiles, select

__all__ = ["CrossValidation", "cross_validate"]


class CrossValidation(NamedTuple):
    """Each halo against an emulator fitted, from scratch, without its fold.

    Attributes:
        folds: ``(n,)``.
        prediction: Mean, error and scatter, each ``{name: (n, bins)}`` in dex.
        residuals: ``{name: (n, bins)}`` log10 of the halo less that mean; NaN where missing.
        mean_absolute_error: ``{name: dex}``.
    """

    folds: np.ndarray
    prediction: Prediction
    residuals: dict[str, np.ndarray]
    mean_absolute_error: dict[str, float]


def _pad_emulator(emulator: Emulator, capacity: int) -> Emulator:
    """The same predictions from the shapes of ``capacity`` haloes."""

    def pad(x: np.ndarray, *axes: int, mode: Any = "constant") -> np.ndarray:
        return np.pad(x, [(0, capacity - size if i in axes else 0) for i, size in enumerate(x.shape)], mode)

    groups, errors, scatter = emulator.groups, emulator.errors, emulator.scatter
    groups = replace(groups, weights=pad(groups.weights, 1))
    if emulator.recipe == "default":
        errors = replace(errors, eigenvectors=pad(errors.eigenvectors, 1, 2), gain=pad(errors.gain, 1))
        by_mass = {
            name: pad(getattr(scatter, name), 0, mode="edge") for name in ("log_mass", "residuals", "std")
        }
        scatter = replace(scatter, **by_mass)
    return replace(emulator, inputs=pad(emulator.inputs, 0), groups=groups, errors=errors, scatter=scatter)


def cross_validate(
    suite: Suite, folds: Any = 5, *, progress: bool = False, **settings: Any
) -> CrossValidation:
    """Hold out whole islands, one fold at a time.

    Args:
        suite: The haloes.
        folds: How many, or the ``(n,)`` fold of each halo, as from ``island_folds``.
        progress: Whether to show a bar.
        settings: Passed to ``fit_emulator``.
    """
    folds = island_folds(suite, folds) if np.ndim(folds) == 0 else np.asarray(folds)
    if folds.shape != (len(suite),) or len(np.unique(folds)) < 2:
        raise ValueError(
            f"folds must have shape ({len(suite)},) and two or more values, got shape {folds.shape}"
        )
    if split := [i for i in np.unique(suite.islands) if len(np.unique(folds[suite.islands == i])) > 1]:
        raise ValueError(f"island {split[0]} lies in several folds, which leaks; use island_folds")
    tables, slices = np.zeros((3, len(suite), suite.layout.bins)), suite.layout.slices
    # Every fold is padded to the same shapes, so that all share one compilation.
    labels, counts = np.unique(folds, return_counts=True)
    capacity = int(len(suite) - counts.min())
    settings.setdefault("capacity", capacity)
    for fold in track(labels, "Cross-validating", show=progress):
        emulator = fit_emulator(select(suite, folds != fold), **settings)
        held = np.resize(np.flatnonzero(folds == fold), counts.max())
        prediction = predict(_pad_emulator(emulator, capacity), suite.theta[held], suite.log_mass[held])
        tables[:, held] = [np.hstack(list(profiles.values())) for profiles in prediction]
    *parts, residuals = (
        {name: table[:, bins] for name, bins in slices.items()}
        for table in (*tables, log_profiles(suite) - tables[0])
    )
    errors = {name: float(np.nanmean(np.abs(table))) for name, table in residuals.items()}
    return CrossValidation(folds, Prediction(*parts), residuals, errors)
