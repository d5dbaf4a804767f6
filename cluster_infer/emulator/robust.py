"""Missing values and heavy tails in a table of haloes by bins. Host-side NumPy, in float64."""

from typing import NamedTuple

import numpy as np

__all__ = ["Standardised", "fill_residuals", "robust_scale", "standardise"]

_CLIP = 3.0  # Robust standard deviations at which the first, linear fit clips a value.
_STUDENT_DOF = 4.0


class Standardised(NamedTuple):
    """One output, less a straight line in mass and divided by the scatter about a linear fit.

    Attributes:
        line: ``(2, bins)`` offset and slope.
        scale: ``(bins,)``; zero for a constant bin.
        values: ``(n, bins)``, NaN where missing.
        clipped: The same with missing values filled and outliers pulled in.
        std: ``(n,)`` relative noise of each halo: large for those that the fit misses in many bins.
    """

    line: np.ndarray
    scale: np.ndarray
    values: np.ndarray
    clipped: np.ndarray
    std: np.ndarray


def robust_scale(residuals: np.ndarray) -> np.ndarray:
    """A standard deviation of each column that ignores NaN and outliers; positive unless all are zero."""
    sizes = np.sort(np.abs(residuals), axis=0)
    median = sizes[np.isfinite(sizes).sum(0) // 2, np.arange(sizes.shape[1])]
    return np.maximum(1.4826 * median, 0.1 * np.nanmean(sizes, axis=0))


def fill_residuals(residuals: np.ndarray, draw: bool = False) -> np.ndarray:
    """Replace NaN by its Gaussian expectation given the row's other bins, or by a ``draw`` around that."""
    missing = np.isnan(residuals)
    if not missing.any():
        return residuals
    scale = robust_scale(residuals) + 1e-12
    scaled = np.nan_to_num(residuals / scale)
    tame, seen = np.clip(scaled, -_CLIP, _CLIP), (~missing).astype(float)
    levels, axes = np.linalg.eigh(tame.T @ tame / np.maximum(seen.T @ seen, 1))
    # Covariances over unequal sets of rows need not be consistent; the lowest level tells by how much.
    levels = np.maximum(levels, 0) + 0.01 + max(0, -levels[0])
    precision = (axes / levels) @ axes.T
    noise = draw * (np.random.default_rng(0).standard_normal(scaled.shape) * levels**0.5) @ axes.T
    for row in np.flatnonzero(missing.any(1)):
        gap = missing[row]
        pull = precision[gap] @ np.where(gap, 0, scaled[row] - noise[row])
        scaled[row, gap] = noise[row, gap] - np.linalg.solve(precision[np.ix_(gap, gap)], pull)
    return np.where(missing, scaled * scale, residuals)


def standardise(inputs: np.ndarray, table: np.ndarray) -> Standardised:
    """Standardise the ``(n, bins)`` log values of one output, whose last input is the mass."""
    centre = np.nanmedian(table, axis=0)
    constant = np.nanmax(np.abs(table - centre), axis=0) <= 1e-12 * np.abs(centre)
    table = np.where(constant, 0, table - centre)
    basis = np.column_stack([np.ones(len(inputs)), inputs[:, -1], inputs[:, -1] ** 2, inputs[:, :-1]])
    # The ridge matters only where haloes are hardly more than parameters.
    ridge = np.diag(np.append([0, 1e-9], np.full(basis.shape[1] - 2, basis.shape[1] / len(basis))))
    solver = np.linalg.solve(basis.T @ basis + ridge, basis.T)
    clipped = np.nan_to_num(table)
    for _ in range(6):
        fit = basis @ (solver @ clipped)
        scale = robust_scale(table - fit)
        residuals = np.clip(table - fit, -_CLIP * scale, _CLIP * scale)
        clipped = fit + np.nan_to_num(residuals)
    residuals = fill_residuals(residuals)
    line = np.linalg.lstsq(basis[:, :2], fit + residuals, rcond=1e-9)[0]
    divisor = np.where(scale > 0, scale, 1)
    misfit = np.mean((residuals / divisor) ** 2, axis=1)
    return Standardised(
        line=line + np.outer([1, 0], centre),
        scale=scale,
        values=(table - basis[:, :2] @ line) / divisor,
        clipped=(fit + residuals - basis[:, :2] @ line) / divisor,
        std=np.sqrt((_STUDENT_DOF + misfit / (np.median(misfit) + 1e-12)) / (_STUDENT_DOF + 1)),
    )
