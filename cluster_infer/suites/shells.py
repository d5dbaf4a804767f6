"""Spherical gas profiles of one halo, summed in logarithmic shells while the snapshot streams by."""

import math
import os
from collections import deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy import constants

from cluster_infer.common.devices import float64_on_cpu
from cluster_infer.suites.arepo import BLOCK, SOLAR_MASS_IN_G, Snapshot, open_snapshot, read_gas
from cluster_infer.suites.projection import KPC_IN_CM

__all__ = ["SOLAR_METALLICITY", "GasProfiles", "Shells", "check_solar", "gas_profiles", "measure_gas"]

SOLAR_METALLICITY = 0.0127  # IllustrisTNG's.
_HYDROGEN = 0.76  # Mass fraction.
_IONISED = (1 + _HYDROGEN) / (2 * _HYDROGEN)  # Electrons per hydrogen atom; AREPO's value without cooling.
_PROTON_G, _KEV_IN_ERG = 1e3 * constants.m_p, 1e10 * constants.e
_IN_FLIGHT = 3  # Blocks that may wait to be summed while the next is read; this bounds the memory.
_MAX_SHELLS = 400


@dataclass(frozen=True)
class Shells:
    """``count`` shells, equal in log r, from ``inner`` to ``outer`` physical kpc; zoomGZ's by default."""

    inner: float = 10.0
    outer: float = 10_000.0
    count: int = 30

    def __post_init__(self) -> None:
        if not (0 < self.inner < self.outer < np.inf and self.count in range(2, _MAX_SHELLS + 1)):
            raise ValueError(f"shells need 0 < inner < outer and a count of 2 to {_MAX_SHELLS}, got {self}")

    @property
    def edges(self) -> np.ndarray:
        """``(count + 1,)`` in kpc."""
        return np.geomspace(self.inner, self.outer, self.count + 1)

    @property
    def radii(self) -> np.ndarray:
        """``(count,)`` geometric centres, in kpc."""
        return np.sqrt(self.edges[1:] * self.edges[:-1])


class GasProfiles(NamedTuple):
    """Three ``(shells,)`` averages, NaN where a shell has no cell.

    Attributes:
        gas_density: All particles per cm³ of the shell, without star-forming cells.
        temperature: Mass-weighted kT in keV.
        metallicity: Mass-weighted, in solar units; NaN throughout if the snapshot has none.
    """

    gas_density: np.ndarray
    temperature: np.ndarray
    metallicity: np.ndarray


@partial(jax.jit, static_argnames="shells")
def _sum_cells(
    cells: dict[str, jax.Array], centre: jax.Array, box: float, kpc: float, shells: Shells
) -> jax.Array:
    """``(4, shells)`` sums of m, m / μ outside star-forming cells, m u μ and m Z, in one pass."""
    offsets = ((cells["Coordinates"][:, axis] - centre[axis]) * (1 / box) for axis in range(3))
    squared = sum((x - jnp.round(x)).astype(jnp.float32) ** 2 for x in offsets)  # Wrapped, then rounded.
    squared *= jnp.float32(box * kpc / shells.inner) ** 2
    steps = jnp.log(squared) * (shells.count / 2 / math.log(shells.outer / shells.inner))
    # Three more columns take the cells inside the first shell, those beyond the last, and those at NaN.
    columns = jnp.where(jnp.isnan(steps), shells.count + 2, jnp.clip(steps + 1, 0, shells.count + 1))

    mass = cells["Masses"]
    particles = (1 + 3 * _HYDROGEN) / 4 + _HYDROGEN * cells.get("ElectronAbundance", _IONISED)  # 1 / μ
    diffuse = jnp.where(cells.get("StarFormationRate", 0) > 0, 0, mass * particles)
    terms = mass, diffuse, mass * cells["InternalEnergy"] / particles, mass * cells.get("GFM_Metallicity", 0)
    slots = jnp.zeros((4, shells.count + 3)).at[:, columns.astype(jnp.int32)]
    sums = slots.add(jnp.stack(terms).astype(float), mode="promise_in_bounds")
    return jnp.where(sums[0, -1] == 0, sums[:, 1:-2], jnp.nan)


def _padded(values: np.ndarray) -> np.ndarray:
    """A full block, so that one compilation serves all; the added cells have no mass."""
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if len(values) == BLOCK:
        return values
    return np.pad(values, [(0, BLOCK - len(values))] + [(0, 0)] * (values.ndim - 1))


def measure_gas(snapshot: Snapshot, centre: ArrayLike, shells: Shells) -> GasProfiles:
    """The profiles around a ``centre`` in the file's unit, with metallicity as a mass fraction."""
    centre, reach = np.asarray(centre, float), snapshot.box * snapshot.kpc / 2
    if centre.shape != (3,) or not np.isfinite(centre).all():
        raise ValueError(f"the centre must be three finite coordinates, got {centre}")
    if shells.outer > reach:
        raise ValueError(
            f"the shells reach {shells.outer:g} kpc, beyond half the box: lower outer to {int(reach)} or less"
        )
    sums, has_metals = np.zeros((4, shells.count)), False
    running: deque[jax.Array] = deque()
    with float64_on_cpu():
        for cells in read_gas(snapshot):
            has_metals = "GFM_Metallicity" in cells
            running.append(
                _sum_cells(jax.tree.map(_padded, cells), centre, snapshot.box, snapshot.kpc, shells)
            )
            if len(running) > _IN_FLIGHT:
                sums += np.asarray(running.popleft())
        sums += sum(map(np.asarray, running))
    if not np.isfinite(sums).all() or (sums[:3] < 0).any():
        raise ValueError(f"the gas of {snapshot.files[0]} has values that are negative, infinite or NaN")
    if not sums[0].any():
        raise ValueError(f"{snapshot.files[0]} has no gas within {shells.outer:g} kpc of {centre.tolist()}")
    mass, particles, heat, metals = np.where(sums > 0, sums, np.nan)
    volumes = 4 / 3 * np.pi * np.diff((shells.edges * KPC_IN_CM) ** 3)
    return GasProfiles(
        gas_density=particles * snapshot.solar_masses * SOLAR_MASS_IN_G / _PROTON_G / volumes,
        temperature=2 / 3 * heat / mass * snapshot.erg_per_g * _PROTON_G / _KEV_IN_ERG,
        metallicity=np.nan_to_num(metals) / mass if has_metals else np.nan * mass,
    )


def check_solar(solar_metallicity: float) -> None:
    """Raise unless it is a mass fraction."""
    if not 0 < solar_metallicity < 1:
        raise ValueError(f"the solar metallicity is a mass fraction such as 0.0127, got {solar_metallicity}")


def gas_profiles(
    snapshot: str | os.PathLike[str],
    centre: ArrayLike,
    shells: Shells = Shells(),
    *,
    solar_metallicity: float = SOLAR_METALLICITY,
) -> GasProfiles:
    """Spherical profiles around any point of an AREPO snapshot, which needs no catalogue.

    Args:
        snapshot: A ``snapdir`` folder, or a snapshot in one file.
        centre: ``(3,)`` in the unit of the file's ``Coordinates``. The box is periodic.
        shells: The radial bins, which must lie within half the box.
        solar_metallicity: The Sun's mass fraction of metals.
    """
    check_solar(solar_metallicity)
    gas = measure_gas(open_snapshot(Path(snapshot).expanduser()), centre, shells)
    return gas._replace(metallicity=gas.metallicity / solar_metallicity)
