"""Solve the Gaussian processes of all bins of a group from one eigendecomposition. NumPy, in float64.

With Qᵀ K Q = diag(λ) and Qᵀ N Q = I for the kernel K and noise N, the inverse of a K + N is
Q diag(1 / (1 + a λ)) Qᵀ. So each component of the profile gets its own signal-to-noise ratio a, and its own
noise level, at O(n²).
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from cluster_infer.emulator.robust import Standardised, fill_residuals, robust_scale

__all__ = ["Components", "solve_components"]

_RATIOS = np.exp(np.linspace(-7, 3, 41))  # Candidates for a.
_SHRINKAGE = 0.1  # Of the noise covariance between bins, towards white noise.
_ROUNDS = 6
_BLOCK = 2**17  # Components x an island's haloes x all haloes that are held at once.
# ψ(r) = r / sqrt(1 + r²) has a mean slope of 1 / 1.6 over normal residuals.
_GAIN = 1.6
# The posterior variance takes the length scales and the components as known, and the residuals were seen
# when both were chosen. Each input and bin adds this much noise variance, over n, to error and scatter alike.
_TUNING_COST = 0.35


class Components(NamedTuple):
    """Independent processes, one for each component, whose mixture is the standardised profile.

    Component c has covariance ``variance[c] * (ratio[c] * K + N)``.

    Attributes:
        mixing: ``(components, bins)``.
        ratio: ``(components,)``.
        variance: ``(components,)``.
        excess: ``(components,)`` error variance on top of the posterior's, from the fit's own tuning.
        targets: ``(n, components)`` what the processes are conditioned on: the data with its tails tamed.
        weights: ``(n, components)``; the posterior mean is the kernel's rows times these.
        eigenvectors: ``(n, n)`` Q.
        eigenvalues: ``(n,)`` λ.
        residuals: ``(n, components)`` of each halo, from a fit without its island.
        error_share: ``(n, components)`` share of each residual's variance that is that fit's error.
    """

    mixing: np.ndarray
    ratio: np.ndarray
    variance: np.ndarray
    excess: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    eigenvectors: np.ndarray
    eigenvalues: np.ndarray
    residuals: np.ndarray
    error_share: np.ndarray


def _separate(spectrum: np.ndarray, eigenvalues: np.ndarray) -> np.ndarray:
    """``(bins, components)`` combinations of bins with uncorrelated noise, best signal-to-noise first."""
    signal_share, identity = eigenvalues / (1 + eigenvalues), np.eye(spectrum.shape[1])
    signal = (spectrum.T * signal_share * (1 - signal_share)) @ spectrum
    noise = (spectrum.T * (1 - signal_share) ** 2) @ spectrum / np.sum((1 - signal_share) ** 2)
    level = np.trace(noise) / len(noise) + 1e-12
    axes = scipy.linalg.eigh(signal, noise + _SHRINKAGE * level * identity)[1][:, ::-1]
    factor = np.linalg.cholesky(axes.T @ (noise + 1e-4 * level * identity) @ axes)
    return np.linalg.solve(factor, axes.T).T


def _best_ratios(spectrum: np.ndarray, eigenvalues: np.ndarray) -> np.ndarray:
    """The most likely signal-to-noise ratio of each column."""
    totals = 1 + np.outer(_RATIOS, eigenvalues)
    misfit = len(spectrum) * np.log((1 / totals) @ spectrum**2 + 1e-30) + np.log(totals).sum(1)[:, None]
    return _RATIOS[np.argmin(misfit, axis=0)]


def _leave_islands_out(
    eigenvectors: np.ndarray, inverse: np.ndarray, alpha: np.ndarray, islands: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each island's residuals given all other islands, and their variances (both ``(n, components)``)."""
    residuals, variances = np.zeros_like(alpha), np.zeros_like(alpha)
    inverse = np.asfortranarray(inverse)  # So that each component's product is one call of BLAS.
    for island in np.unique(islands):
        rows = islands == island
        block = eigenvectors[rows]
        size = max(_BLOCK // block.size, 1)
        for start in range(0, alpha.shape[1], size):
            part = slice(start, start + size)
            covariance = np.linalg.inv((block * inverse[:, part].T[:, None, :]) @ block.T)
            residuals[rows, part] = np.einsum("cij,jc->ic", covariance, alpha[rows, part])
            variances[rows, part] = np.einsum("cii->ic", covariance)
    return residuals, variances


def solve_components(
    kernel: np.ndarray, noise: np.ndarray, data: Standardised, islands: np.ndarray, inputs: int
) -> Components:
    """Condition on one output, given the ``(n, n)`` kernel and noise matrices over so many ``inputs``.

    The fit is an M-estimator. Each round replaces a value by the fit plus a bounded function of its
    residual, and a missing value by what the other haloes and bins predict for it. All bins therefore keep
    one noise matrix, and the result lies near the conditional median even where the scatter is very skewed.
    """
    eigenvalues, eigenvectors = scipy.linalg.eigh(kernel, noise, check_finite=False)
    eigenvalues = np.maximum(eigenvalues, 0)
    spectrum = eigenvectors.T @ data.clipped
    axes = _separate(spectrum, eigenvalues)
    mixing = np.linalg.inv(axes)
    ratio = _best_ratios(spectrum @ axes, eigenvalues)
    inverse = 1 / (1 + np.outer(eigenvalues, ratio))
    precision = eigenvectors**2 @ inverse
    missing = np.isnan(data.values)
    level = (np.sqrt(np.diag(noise)) / data.std)[:, None]

    tamed = np.where(missing, data.clipped, data.values)
    for number in range(_ROUNDS + 1):
        targets = tamed @ axes
        spectrum = eigenvectors.T @ targets
        alpha = eigenvectors @ (spectrum * inverse)
        if number == _ROUNDS:
            break
        fit, unseen = (kernel @ alpha * ratio) @ mixing, (targets - alpha / precision) @ mixing
        bound = level * robust_scale((data.values - unseen) / level) + 1e-12
        residuals = data.values - fit
        tamed = fit + _GAIN * residuals / np.sqrt(1 + (residuals / bound) ** 2)
        tamed = unseen + fill_residuals(tamed - unseen)

    gaps, variances = _leave_islands_out(eigenvectors, inverse, alpha, islands)
    residuals = fill_residuals(data.values - (targets - gaps) @ mixing, draw=True)
    variance = np.mean(spectrum**2 * inverse, axis=0)
    tuning = min(_TUNING_COST * (inputs + len(ratio)) / len(kernel), 0.5)
    return Components(
        mixing=mixing,
        ratio=ratio,
        variance=variance,
        excess=tuning * variance * np.median(np.diag(noise)),
        targets=targets,
        weights=alpha * ratio,
        eigenvectors=eigenvectors,
        eigenvalues=eigenvalues,
        residuals=np.sqrt(1 + tuning) * residuals @ axes,
        error_share=np.clip(1 - np.diag(noise)[:, None] / variances, 0, 1),
    )
