"""One HDF5 file per object: plain arrays and JSON attributes, written atomically, never pickled."""

import dataclasses
import functools
import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from os import PathLike, fsync
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  Registers the filters with which a file may have been repacked.
import jax
import numpy as np

__all__ = ["FORMAT_VERSION", "atomic_path", "read_object", "write_object"]

FORMAT_VERSION = 1
_FORMAT = "cluster-infer"


@contextmanager
def atomic_path(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` once the block succeeds; parent folders are made."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}.partial{target.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _write(group: h5py.Group, thing: Any) -> None:
    """Arrays become datasets, dataclasses and mappings groups, and all else one JSON attribute."""
    if dataclasses.is_dataclass(thing):
        group.attrs["kind"] = type(thing).__name__
        thing = {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
    config = {}
    for name, value in thing.items():
        if isinstance(value, np.ndarray | jax.Array):
            group.create_dataset(name, data=np.asarray(value), fletcher32=value.ndim > 0 and value.size > 0)
        elif dataclasses.is_dataclass(value) or isinstance(value, Mapping):
            _write(group.create_group(name, track_order=True), value)
        else:
            config[name] = value
    group.attrs["config"] = json.dumps(config, default=lambda number: number.item())


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _read(group: h5py.Group, kinds: Mapping[str, type]) -> Any:
    fields = {name: _as_tuples(value) for name, value in json.loads(group.attrs["config"]).items()}
    for name, node in group.items():
        fields[name] = _read(node, kinds) if isinstance(node, h5py.Group) else node[...]
    return kinds[group.attrs["kind"]](**fields) if "kind" in group.attrs else fields


@functools.cache
def _versions() -> str:
    """Looking these up takes longer than writing a small file."""
    return json.dumps({name: version(name) for name in (_FORMAT, "jax", "flax")})


def write_object(path: str | PathLike[str], thing: Any) -> None:
    """Store a dataclass of arrays, JSON values, tuples, mappings and other such dataclasses."""
    with atomic_path(path) as scratch, h5py.File(scratch, "w", track_order=True) as file:
        file.attrs["format"] = _FORMAT
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["written"] = datetime.now(UTC).isoformat(timespec="seconds")
        file.attrs["versions"] = _versions()
        _write(file, thing)


def read_object(path: str | PathLike[str], classes: tuple[type, ...]) -> Any:
    """Read what :func:`write_object` stored, with NumPy arrays. Only ``classes`` are ever built."""
    path = Path(path).expanduser()
    if path.is_dir():
        inside = ", ".join(sorted(file.name for file in path.glob("*.h5"))[:5]) or "no .h5 file"
        raise FileNotFoundError(f"{path} is a folder, not a file; it holds {inside}")
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    kinds = {cls.__name__: cls for cls in classes}
    try:
        with h5py.File(path, "r") as file:
            if file.attrs.get("format") != _FORMAT:
                raise ValueError(f"{path} is an HDF5 file, but cluster-infer did not write it")
            if (found := file.attrs["format_version"]) > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {found}, and this release reads up to {FORMAT_VERSION}: "
                    "upgrade cluster-infer"
                )
            if (kind := file.attrs["kind"]) not in kinds:
                raise ValueError(
                    f"{path} holds a {kind}, which is not what was asked for. cluster_infer.load and "
                    "gan.load each read their own package's files, and a run's model is its model.h5"
                )
            return _read(file, kinds)
    except (OSError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or is not a cluster-infer file: {error}") from error
