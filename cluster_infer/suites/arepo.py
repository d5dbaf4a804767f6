"""The HDF5 snapshots and group catalogues of AREPO, as IllustrisTNG and CAMELS lay them out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401  Registers the compression filters.
import numpy as np

from cluster_infer.suites.projection import KPC_IN_CM

__all__ = [
    "BLOCK",
    "SOLAR_MASS_IN_G",
    "Group",
    "Snapshot",
    "find_catalogue",
    "find_snapshots",
    "open_snapshot",
    "read_gas",
    "read_group",
]

SOLAR_MASS_IN_G = 1.989e33  # AREPO's.
BLOCK = 2**17  # Cells read at a time.
_UNITS = {
    "UnitLength_in_cm": KPC_IN_CM,
    "UnitMass_in_g": 1e10 * SOLAR_MASS_IN_G,
    "UnitVelocity_in_cm_per_s": 1e5,
}
_CONTAMINATION = 0.05  # Low-resolution over high-resolution dark matter, above which a group is passed over.
_CHUNK_CACHE = 2**25  # Bytes; a compressed chunk that two blocks share is then inflated once.
# A field may be absent only if the header does not claim the physics that writes it.
_OPTIONAL = {"ElectronAbundance": "Flag_Cooling", "StarFormationRate": "Flag_Sfr", "GFM_Metallicity": None}


@dataclass(frozen=True)
class Snapshot:
    """The files of a snapshot, and what their header says.

    Attributes:
        files: The chunks, in order.
        redshift: From ``Redshift``; ``Time`` is no scale factor in a run that is not cosmological.
        cosmology: ``HubbleParam``, and ``Omega0`` and ``OmegaBaryon`` where they are set.
        box: The period, in the file's length unit.
        kpc: That unit in physical kpc.
        solar_masses: The mass unit.
        erg_per_g: The unit of ``InternalEnergy``.
    """

    files: tuple[Path, ...]
    redshift: float
    cosmology: dict[str, float]
    box: float
    kpc: float
    solar_masses: float
    erg_per_g: float


@dataclass(frozen=True)
class Group:
    """A friends-of-friends group: its row, its centre in the file's unit, and log10 masses in Msun."""

    number: int
    centre: tuple[float, ...]
    log_m200c: float
    log_m500c: float


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    try:
        # Locks fail on many read-only and parallel file systems.
        with h5py.File(path, "r", locking=False, rdcc_nbytes=_CHUNK_CACHE) as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or is not AREPO output: {error}") from error


def _outputs(folder: Path, stems: str) -> dict[int, Path]:
    """The folders of chunks and the single files of one kind, by snapshot number."""
    paths = [path for place in (folder / "output", folder) if place.is_dir() for path in place.iterdir()]
    matches = {path: re.fullmatch(rf"(?:{stems})_(\d+)(?:\.hdf5)?", path.name) for path in sorted(paths)}
    return {int(match[1]): path for path, match in matches.items() if match}


def find_snapshots(folder: Path) -> dict[int, Path]:
    """The snapshots in a simulation's folder or in its ``output``, by number."""
    return _outputs(folder, "snapdir|snapshot|snap")


def find_catalogue(folder: Path, number: int) -> tuple[Path, ...]:
    """The chunks of the group catalogue of one snapshot, in order."""
    path = _outputs(folder, "groups|fof_subhalo_tab").get(number)
    if path is None:
        raise FileNotFoundError(
            f"{folder} has no catalogue groups_{number:03d}; name a separate tree with the catalogues option"
        )
    return _chunks(path, "NumFiles")


def _chunks(path: Path, counter: str) -> tuple[Path, ...]:
    """The files of a folder in numerical order, or a single file; as many as the header counts."""
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    files = [path] if path.is_file() else [x for x in path.glob("*.hdf5") if not x.name.startswith(".")]
    if not files:
        raise FileNotFoundError(f"{path} holds no .hdf5 files")
    number = {x: int(found[1]) if (found := re.search(r"\.(\d+)\.hdf5$", x.name)) else 0 for x in files}
    files.sort(key=number.__getitem__)
    with _opened(files[0]) as file:
        expected = int(file["Header"].attrs.get(counter, len(files)))
    if absent := set(range(expected)) - set(number.values()):
        raise ValueError(f"{path} lacks chunk {min(absent)} of the {expected} that the header counts")
    if len(files) > expected:
        raise ValueError(f"{path} holds {len(files)} .hdf5 files, but the header counts {expected} chunks")
    return tuple(files)


def open_snapshot(path: Path) -> Snapshot:
    """Read the header of a ``snapdir`` folder, or of a snapshot in one file."""
    files = _chunks(path, "NumFilesPerSnapshot")
    with _opened(files[0]) as file:
        header = dict(file["Parameters"].attrs if "Parameters" in file else {}) | dict(file["Header"].attrs)
        h, redshift, box = (float(header[name]) for name in ("HubbleParam", "Redshift", "BoxSize"))
    if not (0 < h < 2 and redshift > -1 and box > 0):
        raise ValueError(f"{files[0]} has HubbleParam = {h:g}, Redshift = {redshift:g} and BoxSize = {box:g}")
    length, mass, speed = (float(header.get(name, usual)) for name, usual in _UNITS.items())
    cosmology = {x: float(header[x]) for x in ("HubbleParam", "Omega0", "OmegaBaryon") if header.get(x)}
    kpc = length / KPC_IN_CM / h / (1 + redshift)
    return Snapshot(files, redshift, cosmology, box, kpc, mass / SOLAR_MASS_IN_G / h, speed**2)


def _check_epoch(file: h5py.File, snapshot: Snapshot) -> None:
    header = file["Header"].attrs
    for name, value in {
        "Redshift": snapshot.redshift,
        "HubbleParam": snapshot.cosmology["HubbleParam"],
    }.items():
        if abs(header.get(name, value) - value) > 1e-4:
            raise ValueError(
                f"{file.filename} has {name} = {header[name]:g}, but {snapshot.files[0]} has {value:g}"
            )


def read_group(catalogue: tuple[Path, ...], snapshot: Snapshot, number: int | None = None) -> Group:
    """The group of that ``number``, or else the zoom's halo: the first that is not contaminated."""
    before = 0
    for path in catalogue:
        with _opened(path) as file:
            _check_epoch(file, snapshot)
            if not file["Header"].attrs.get("Ngroups_ThisFile", len(file.get("Group", ()))):
                continue
            groups = file["Group"]
            types = groups["GroupMassType"][:]
            clean = types[:, 2] < _CONTAMINATION * types[:, 1]
            wanted = clean if number is None else before + np.arange(len(types)) == number
            if wanted.any():
                row = int(wanted.argmax())
                m500c = groups["Group_M_Crit500"][row] if "Group_M_Crit500" in groups else np.nan
                masses = np.array([groups["Group_M_Crit200"][row], m500c], float) * snapshot.solar_masses
                with np.errstate(divide="ignore"):
                    logs = np.log10(masses).tolist()
                return Group(before + row, tuple(groups["GroupPos"][row].tolist()), *logs)
            before += len(types)
    what = f"under {_CONTAMINATION:.0%} of low-resolution mass" if number is None else f"the number {number}"
    raise ValueError(f"none of the {before} groups in {catalogue[0].parent} has {what}")


def _gas_fields(file: h5py.File) -> dict[str, h5py.Dataset]:
    header, gas = file["Header"].attrs, file["PartType0"]
    present = set(gas)
    optional = [name for name, flag in _OPTIONAL.items() if name in present or (flag and header.get(flag))]
    names = ["Coordinates", "Masses", "InternalEnergy", *optional]
    if absent := set(names) - present:
        raise ValueError(f"{file.filename} lacks PartType0/{min(absent)}")
    fields = {name: gas[name] for name in names}
    cells = fields["Masses"].size
    for name, field in fields.items():
        if field.shape != (shape := (cells, 3) if name == "Coordinates" else (cells,)):
            raise ValueError(f"PartType0/{name} of {file.filename} has shape {field.shape}, not {shape}")
    return fields


def read_gas(snapshot: Snapshot) -> Iterator[dict[str, np.ndarray]]:
    """The gas cells, at most ``BLOCK`` at a time, as ``{field: array}`` in the file's units."""
    seen, total, names = 0, None, None
    for path in snapshot.files:
        with _opened(path) as file:
            _check_epoch(file, snapshot)
            header = file["Header"].attrs
            if "NumPart_Total" in header:
                total = int(header["NumPart_Total"][0]) + (
                    int(header.get("NumPart_Total_HighWord", [0])[0]) << 32
                )
            if not len(file.get("PartType0", ())):
                continue
            fields = _gas_fields(file)
            names = names or set(fields)
            if odd := names ^ set(fields):
                raise ValueError(f"only some chunks of {path.parent} have PartType0/{min(odd)}")
            cells = len(fields["Masses"])
            step = max(BLOCK, *(field.chunks[0] if field.chunks else 0 for field in fields.values()))
            for start in range(0, cells, step):  # No less than an HDF5 chunk, which is inflated whole.
                piece = {name: field[start : start + step] for name, field in fields.items()}
                for first in range(0, len(piece["Masses"]), BLOCK):
                    yield {name: values[first : first + BLOCK] for name, values in piece.items()}
            seen += cells
    if total not in (None, seen):
        raise ValueError(
            f"the header of {snapshot.files[0]} counts {total} gas cells, and its chunks hold {seen}"
        )
