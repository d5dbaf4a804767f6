"""From folders of AREPO output and a parameter table to a saved suite."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.interpolate import RegularGridInterpolator

from cluster_infer.common.progress import track
from cluster_infer.common.storage import read_object, write_object
from cluster_infer.parameters import Prior
from cluster_infer.suites.arepo import Group, find_catalogue, find_snapshots, open_snapshot, read_group
from cluster_infer.suites.mock import MOCK_PRIOR
from cluster_infer.suites.projection import compton_y
from cluster_infer.suites.runs import Runs, read_prior, read_runs
from cluster_infer.suites.shells import SOLAR_METALLICITY, Shells, check_solar, measure_gas
from cluster_infer.suites.suite import MASS_RANGE, Layout, Suite, make_suite
from cluster_infer.suites.xray import load_cooling, xray_brightness

__all__ = ["Extraction", "extract_suite"]

PathLike = str | os.PathLike[str]
Profiles = dict[str, np.ndarray]
_METHOD = 1  # Raise this when the profiles of the same files change, so that kept haloes are measured again.
_SAME_REDSHIFT = 0.01
_SAME_PARAMETER = 0.01  # Relative; tables and parameter files round differently.
_LISTED = 10


class Extraction(NamedTuple):
    """What :func:`extract_suite` made.

    Attributes:
        suite: As saved.
        folders: The simulation of each of its rows.
        groups: The row of each halo in its catalogue.
        failed: ``{folder: reason}`` of the simulations that were skipped.
        notes: Sentences on whatever else was left out.
    """

    suite: Suite
    folders: list[Path]
    groups: list[int]
    failed: dict[Path, str]
    notes: list[str]


@dataclass(frozen=True)
class Halo:
    """One simulation's result, as it is kept between runs; ``gas`` is ``(3, shells)``."""

    group: Group
    redshift: float
    gas: np.ndarray


def _number(folder: Path) -> int | None:
    return int(found[0]) if (found := re.search(r"\d+$", folder.name)) else None


def _find_rows(sources: Sequence[PathLike], runs: Runs) -> dict[int, Path]:
    """The folder of each row of the table that has one. A source is a simulation, or holds simulations."""
    index = {key: row for row, key in enumerate(runs.keys)}
    folders: dict[int, Path] = {}

    def row_of(folder: Path) -> int | None:
        return index.get(folder.name, index.get(str(_number(folder))))

    for source in (Path(os.path.abspath(Path(x).expanduser())) for x in sources):  # noqa: PTH100  Keeps links' names.
        if not source.is_dir():
            raise FileNotFoundError(f"{source} is not a folder of a simulation or of simulations")
        inside = [] if find_snapshots(source) else [x for x in sorted(source.iterdir()) if x.is_dir()]
        holds_runs = any(map(find_snapshots, inside))
        for folder in inside if holds_runs else [source]:
            row = row_of(folder)
            if row is None and find_snapshots(folder):
                raise ValueError(
                    f"the parameter table has no row for {folder}, by its name or its last number"
                )
            if row is None and not holds_runs:
                raise FileNotFoundError(
                    f"neither {source} nor a folder in it has a snapshot such as snapdir_090"
                )
            if row is not None and folders.setdefault(row, folder) != folder:
                raise ValueError(f"{folders[row]} and {folder} both match the row for {runs.keys[row]}")
    if not folders:
        raise ValueError("give the folder of at least one simulation")
    return dict(sorted(folders.items(), key=lambda item: (_number(item[1]) or 0, item[1].name)))


def _measure(
    folder: Path,
    catalogues: Path,
    number: int | None,
    group: int | None,
    parameters: dict[str, float],
    shells: Shells,
    kept: Path,
) -> Halo:
    """One halo: from ``kept`` if its files and settings are unchanged, or else measured and put there."""
    snapshots = find_snapshots(folder)
    chosen = max(snapshots, default=None) if number is None else number
    if chosen not in snapshots:
        raise FileNotFoundError("it has no snapshot" + ("" if number is None else f" {number}"))
    snapshot = open_snapshot(snapshots[chosen])
    if number is None and abs(snapshot.redshift) > _SAME_REDSHIFT:
        raise ValueError(
            f"its last snapshot is at z = {snapshot.redshift:.3g}; ask for it by number to use it"
        )
    for name, value in snapshot.cosmology.items():
        if abs(parameters.get(name.lower(), value) / value - 1) > _SAME_PARAMETER:
            raise ValueError(
                f"its header has {name} = {value:g}, but its row has {parameters[name.lower()]:g}"
            )
    catalogue = find_catalogue(catalogues, chosen)
    stamps = [
        (folder.name, x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in snapshot.files + catalogue
    ]
    digest = hashlib.sha256(repr((_METHOD, stamps, group, shells.edges.tolist())).encode()).hexdigest()
    path = kept / f"{folder.name}-{digest[:16]}.h5"
    with suppress(OSError, ValueError):  # Absent or damaged.
        return read_object(path, (Halo, Group))
    found = read_group(catalogue, snapshot, group)
    if not MASS_RANGE[0] <= found.log_m200c <= MASS_RANGE[1]:
        raise ValueError(
            f"group {found.number} has log10 M200c = {found.log_m200c:.3g}, outside {MASS_RANGE}"
        )
    halo = Halo(found, snapshot.redshift, np.array(measure_gas(snapshot, found.centre, shells)))
    write_object(path, halo)
    return halo


def _profiles(
    haloes: list[Halo], radii: np.ndarray, solar: float, cooling: RegularGridInterpolator | None
) -> Profiles:
    density, temperature, metals = np.stack([halo.gas for halo in haloes], axis=1)
    profiles = {"gas_density": density, "temperature": temperature, "metallicity": metals / solar}
    # Beyond a zoom's last cell there is no gas. An empty shell further in is unresolved, and stays missing.
    beyond = np.logical_and.accumulate(np.isnan(temperature[:, ::-1]), axis=1)[:, ::-1]
    density, temperature, metallicity = (np.where(beyond, 0, table) for table in profiles.values())
    if cooling is not None:
        profiles["xray"] = xray_brightness(radii, density, temperature, metallicity, cooling)
    profiles["compton_y"] = compton_y(radii, density, temperature)
    return {name: table for name, table in profiles.items() if name == "compton_y" or (table > 0).any()}


def _build(
    runs: Runs, prior: Prior, folders: dict[int, Path], haloes: list[Halo], shells: Shells, profiles: Profiles
) -> Suite:
    redshifts = np.array([halo.redshift for halo in haloes])
    if np.ptp(redshifts) > _SAME_REDSHIFT:
        first, last = (list(folders.values())[i] for i in (redshifts.argmin(), redshifts.argmax()))
        raise ValueError(f"{first} is at z = {redshifts.min():.3g} and {last} at z = {redshifts.max():.3g}")
    z = f"z = {redshifts.mean():.3g}" if abs(redshifts.mean()) > _SAME_REDSHIFT else "z = 0"
    numbers = [number for number in map(_number, folders.values()) if number is not None and number < 2**63]
    log_m500c = np.array([halo.group.log_m500c for halo in haloes])
    suite = make_suite(
        prior,
        runs.theta[list(folders)],
        [halo.group.log_m200c for halo in haloes],
        profiles,
        radii={name: shells.radii[: table.shape[1]] for name, table in profiles.items()},
        seeds=[runs.seeds[row] for row in folders],
        ids=numbers if len(set(numbers)) == len(folders) else list(folders),
        log_m500c=log_m500c if (log_m500c >= MASS_RANGE[0]).all() else None,
        source=f"extracted from {len(haloes)} AREPO snapshots at {z}",
    )
    # Halo radii are computed at z = 0 everywhere, so whatever scales by them must refuse another epoch.
    unit = "kpc" if z == "z = 0" else f"kpc at {z}"
    return dataclasses.replace(suite, layout=dataclasses.replace(suite.layout, radius_unit=unit))


def _some(items: Sequence[str], separator: str = ", ") -> str:
    more = [f"and {len(items) - _LISTED} more"] if len(items) > _LISTED else []
    return separator.join([*items[:_LISTED], *more])


def _notes(suite: Suite, runs: Runs, given: dict[int, Path], xray: bool) -> list[str]:
    wanted = ["metallicity", "xray"] if xray else ["metallicity"]
    counts = np.isfinite(suite.profiles["temperature"]).sum(0)
    lists = {
        "Rows of the table without a folder": [key for row, key in enumerate(runs.keys) if row not in given],
        "Columns that are not in the prior, and were not read": runs.unused,
        "Left out, since no halo has a value; they need GFM_Metallicity": [
            x for x in wanted if x not in suite.profiles
        ],
        "Left out, since some haloes lack it": [] if "m500c" in suite.masses else ["M500c"],
        "Haloes that lack projected bins, since a sight line meets an empty shell": [
            str(number) for number in suite.ids[np.isnan(suite.profiles["compton_y"]).any(1)]
        ],
        "Radii in kpc at which no halo has gas; narrow the shells before fitting": [
            f"{radius:.4g}" for radius in suite.radii["temperature"][counts == 0]
        ],
    }
    return [f"{text}: {_some(items)}" for text, items in lists.items() if items]


def extract_suite(
    simulations: PathLike | Sequence[PathLike],
    parameters: PathLike,
    out: PathLike,
    *,
    prior: Prior | PathLike | None = None,
    catalogues: PathLike | None = None,
    snapshot: int | None = None,
    shells: Shells = Shells(),  # noqa: B008  Immutable.
    solar_metallicity: float = SOLAR_METALLICITY,
    xray: bool = True,
    emissivity: PathLike | None = None,
    skip_failed: bool = False,
    progress: bool = False,
) -> Extraction:
    """Measure one halo in each simulation, and save them as a suite.

    Each finished halo is kept in the folder ``<out>.haloes``, so a second call reads only the snapshots
    that are new or changed. ``docs/simulators.md`` has the formats and the method.

    Args:
        simulations: Folders of simulations, or one that holds them.
        parameters: A text table with a row for each.
        out: The suite's file. An earlier suite is replaced; any other file is refused.
        prior: The parameter box, or a table of it; zoomGZ's by default.
        catalogues: A separate tree, which holds each catalogue in a folder named as its simulation.
        snapshot: Its number. By default the last, which must be at z = 0.
        shells: The radial bins.
        solar_metallicity: The Sun's mass fraction of metals.
        xray: Whether to make X-ray profiles, which need a table of emissivities.
        emissivity: That table; see ``load_cooling`` for the default.
        skip_failed: Whether to save the suite without the simulations that cannot be read.
        progress: Whether to show a bar.
    """
    out = Path(out).expanduser()
    check_solar(solar_metallicity)
    if out.exists():
        try:
            read_object(out, (Suite, Layout, Prior))
        except (OSError, ValueError) as error:
            raise ValueError(f"{out} exists and is not a suite; name another file to write") from error
    box = MOCK_PRIOR if prior is None else prior if isinstance(prior, Prior) else read_prior(prior)
    runs = read_runs(parameters, box)
    given = _find_rows([simulations] if isinstance(simulations, str | os.PathLike) else simulations, runs)
    cooling = load_cooling(emissivity) if xray else None
    kept = out.with_name(f"{out.name}.haloes")
    kept.mkdir(parents=True, exist_ok=True)

    folders, haloes, failed = {}, [], {}
    for row, folder in track(given.items(), "Extracting haloes", show=progress):
        tree = folder if catalogues is None else Path(catalogues).expanduser() / folder.name
        values = dict(zip(map(str.lower, box.names), runs.theta[row], strict=True))
        try:
            haloes.append(_measure(folder, tree, snapshot, runs.groups[row], values, shells, kept))
            folders[row] = folder
        except (FileNotFoundError, PermissionError, ValueError) as error:
            failed[folder] = str(error)
    if failed and not (skip_failed and haloes):
        advice = f"The other {len(haloes)} are kept in {kept}; run again once these are mended, or skip them"
        lines = _some([f"{folder.name}: {reason}" for folder, reason in failed.items()], "\n  ")
        raise ValueError(
            f"{len(failed)} of {len(given)} simulations failed:\n  {lines}" + f"\n{advice}" * bool(haloes)
        )

    suite = _build(
        runs, box, folders, haloes, shells, _profiles(haloes, shells.radii, solar_metallicity, cooling)
    )
    write_object(out, suite)
    groups = [halo.group.number for halo in haloes]
    return Extraction(suite, list(folders.values()), groups, failed, _notes(suite, runs, given, xray))
