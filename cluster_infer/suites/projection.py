"""Line-of-sight projection of spherical profiles, and the Compton-y that follows from it."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import constants

__all__ = ["ELECTRONS_PER_PARTICLE", "KPC_IN_CM", "compton_y", "project"]

KPC_IN_CM = 1e5 * constants.parsec
# n_e over the published density of all particles; inferred from the X-ray table.
ELECTRONS_PER_PARTICLE = 0.5126
_THOMSON_CM2 = 1e4 * constants.value("Thomson cross section")
_ELECTRON_KEV = 1e3 * constants.value("electron mass energy equivalent in MeV")


def project(radii: ArrayLike, emissivity: ArrayLike) -> np.ndarray:
    """Integrate a spherical profile along the line of sight, out to its last radius.

    The emissivity is linear in r between the radii, and each segment is integrated exactly.

    Args:
        radii: ``(bins,)`` increasing, in kpc.
        emissivity: ``(..., bins)`` per cm of path. NaN spoils only the sight lines that cross it.

    Returns:
        ``(..., bins - 1)`` at projected radii ``radii[:-1]``; the last sight line has no length.
    """
    radii, emissivity = np.asarray(radii, float), np.asarray(emissivity, float)
    if emissivity.shape[-1:] != radii.shape:
        raise ValueError(f"emissivity must have shape (..., {radii.size}), got {emissivity.shape}")
    impact = radii[:-1, None]
    depth = np.sqrt(np.maximum(radii**2 - impact**2, 0))
    length = np.diff(depth)
    moment = np.diff(radii * depth + impact**2 * np.arcsinh(depth / impact)) / 2  # ∫ r dz
    outer = (moment - radii[:-1] * length) / np.diff(radii)
    weights = np.pad(length - outer, ((0, 0), (0, 1))) + np.pad(outer, ((0, 0), (1, 0)))
    column = 2 * KPC_IN_CM * np.nan_to_num(emissivity) @ weights.T
    return np.where(np.isnan(emissivity) @ (weights.T != 0), np.nan, column)


def compton_y(radii: ArrayLike, gas_density: ArrayLike, temperature: ArrayLike) -> np.ndarray:
    """Compton-y ``(..., bins - 1)`` from particles per cm³ and kT in keV, at ``radii`` in kpc."""
    pressure = ELECTRONS_PER_PARTICLE * np.asarray(gas_density, float) * np.asarray(temperature, float)
    return project(radii, _THOMSON_CM2 * pressure / _ELECTRON_KEV)
