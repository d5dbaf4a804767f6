"""Noise is Gaussian in linear values, which may be negative; the rest of the model lives in their logs."""

import math

import numpy as np
from scipy.linalg import cho_factor, cho_solve

__all__ = ["linearise"]

_LN10 = math.log(10)
_ROUNDS, _SETTLED = 40, 2e-3  # dex
_REACH = 3.0  # Standard deviations from a measurement within which its true value is sought.
_DETECTED = 5.0  # Likewise below it: among many faint bins, noise alone lifts some by 3.
_WIDEST = 2.0  # Variance of ln(value) beyond which a straight line is no guide.


def linearise(
    values: np.ndarray, noise: np.ndarray, fraction: np.ndarray, mean: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Replace the measurements by log10 values with Gaussian errors that say the same.

    Each bin's 10**x becomes the best straight line over the x that the model and all the measurements allow,
    and the line's misfit joins the noise (iterated posterior linearisation). A precise value becomes its
    logarithm; one at or below zero pulls the model down as far as its error warrants.

    Args:
        values: ``(bins,)`` linear.
        noise: ``(bins, bins)`` their covariance.
        fraction: ``(bins,)`` further errors, in proportion to the true values.
        mean: ``(bins,)`` of the true log10 values before the measurement.
        covariance: ``(bins, bins)`` likewise.

    Returns:
        ``(bins,)`` log10 values and their ``(bins, bins)`` covariance.
    """
    error = np.sqrt(np.diag(noise))
    high = (np.maximum(values, (fraction > 0) * -values) + _REACH * error) / np.maximum(
        1 - _REACH * fraction, 0.01
    )
    high = np.where(values < 0, np.maximum(high, _REACH * error), high)
    low = np.maximum((values - _DETECTED * error) / (1 + _REACH * fraction), 1e-8 * high)
    centre, width = np.log10(np.clip(np.maximum(abs(values), error), low, high)), np.zeros(len(values))
    for _ in range(_ROUNDS):
        expected = 10**centre * np.exp(width / 2)
        # A line alone misses that additive noise excludes bright values faster than faint ones.
        additive = (error / (np.hypot(error, fraction * expected) + 1e-300)) ** 2
        logs = centre + (values / expected - 1 - additive * width) / _LN10
        spread = (
            noise / np.outer(expected, expected) + np.diag(np.expm1(width) - width + fraction**2)
        ) / _LN10**2
        gain = cho_solve(cho_factor(covariance + spread), covariance).T
        step = np.clip(mean + gain @ (logs - mean), np.log10(low), np.log10(high)) - centre
        widening = np.clip(_LN10**2 * np.sum(gain * spread, axis=1), 0, _WIDEST) - width
        if max(abs(step).max(), abs(widening).max()) < _SETTLED:
            break
        centre, width = centre + 0.6 * step, width + 0.6 * widening
    return logs, spread
