"""Soft X-ray surface brightness from spherical gas profiles, as the published zoomGZ table was made."""

import os
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import RegularGridInterpolator

from cluster_infer.suites.projection import ELECTRONS_PER_PARTICLE, project
from cluster_infer.suites.zoomgz import download

__all__ = ["load_cooling", "xray_brightness"]

_URL = "https://raw.githubusercontent.com/ethlau/cgm_toolkit/4d8d238e97808dfd2e69245ba384360ec0c93574/data/"
_NAME, _HASH = "etable_05_2keV.hdf5", "6d4513a4d8e9761a0c5fa61e10bd72a172533170fe8b42e5a7cded13aac64d7b"
_ELECTRONS_PER_HYDROGEN = 1.2


def load_cooling(path: str | os.PathLike[str] | None = None) -> RegularGridInterpolator:
    """The emissivity Λ in erg cm³/s, bilinear in log10 of kT / keV and of Z / Zsun.

    Args:
        path: An HDF5 file with ``temperature_array``, ``metallicity_array`` and ``emissivity_table``. By
            default, Erwin Lau's APEC table for 0.5 to 2 keV: from the folder that ``CLUSTER_INFER_DATA``
            names if it is there, or else downloaded once (13 kB).
    """
    if path is None:
        folder = os.environ.get("CLUSTER_INFER_DATA")
        if not folder or not (Path(folder).expanduser() / _NAME).is_file():
            folder = str(
                download(_URL, {_NAME: _HASH}, None, "name an emissivity table, or leave X-rays out")
            )
        path = Path(folder) / _NAME
    try:
        with h5py.File(Path(path).expanduser(), "r") as file:
            axes = [
                np.log10(file[f"{name}_array"][:].astype(float)) for name in ("temperature", "metallicity")
            ]
            return RegularGridInterpolator(
                axes, file["emissivity_table"][:].astype(float), bounds_error=False
            )
    except (OSError, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is not a table of emissivity by temperature and metallicity: {error}"
        ) from error


def xray_brightness(
    radii: ArrayLike,
    gas_density: ArrayLike,
    temperature: ArrayLike,
    metallicity: ArrayLike,
    cooling: RegularGridInterpolator,
) -> np.ndarray:
    """Rest-frame erg/s/cm²/sr, ``(..., bins - 1)``, from profiles in the suite's units at ``radii`` in kpc.

    The emissivity is Λ n_e n_H / 4π, with Λ from :func:`load_cooling` held at the edges of its table.
    """
    with np.errstate(divide="ignore"):
        logs = np.log10(temperature), np.log10(metallicity)
    at = tuple(np.clip(x, axis[0], axis[-1]) for x, axis in zip(logs, cooling.grid, strict=True))
    electrons = ELECTRONS_PER_PARTICLE * np.asarray(gas_density, float)
    return project(radii, cooling(at) * electrons**2 / (_ELECTRONS_PER_HYDROGEN * 4 * np.pi))
