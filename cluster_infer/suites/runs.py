"""The tables that describe a set of simulations: their parameters, and the box that holds them."""

import os
import re
from typing import NamedTuple

import numpy as np

from cluster_infer.common.sheets import Sheet, check_rows, naming, read_sheet
from cluster_infer.parameters import Prior, check_theta, make_prior

__all__ = ["Runs", "read_prior", "read_runs"]

_KEYS = {"folder": "folder", "name": "name", "id": "id", "": "unnamed"}
_BOX = {name: name for name in ("name", "low", "high", "log", "fiducial")}
_BOX |= {"parameter": "name", "min": "low", "max": "high"}
_BOX |= {"paramname": "name", "minval": "low", "maxval": "high", "logflag": "log", "fiducialval": "fiducial"}
_YES, _NO = ("1", "true", "yes"), ("0", "false", "no", "")


class Runs(NamedTuple):
    """A parameter table, with one entry for each simulation.

    Attributes:
        keys: The name of its folder, or the number that ends that name.
        theta: ``(n, parameters)`` physical values.
        seeds: The label that it shares with its base or surrogate; empty if it has none.
        groups: The row of its halo in the catalogue, or ``None`` for the first that is not contaminated.
        unused: The names of the columns that were not read.
    """

    keys: list[str]
    theta: np.ndarray
    seeds: list[str]
    groups: list[int | None]
    unused: list[str]


def _words(sheet: Sheet, name: str) -> list[str]:
    """A column as text, in which 7, 007 and 7.0 are the same, and so are all the ways of leaving it blank."""
    cells = np.where(sheet.filled(name), sheet.text(name), "").tolist()
    return [re.sub(r"^0*(\d+)(\.0*)?$", r"\1", cell) for cell in cells]


def _check_filled(sheet: Sheet, *names: str) -> None:
    for name in names:
        if name not in sheet.columns:
            raise ValueError(f"it has no column {name}")
        check_rows(~sheet.filled(name), sheet.labels, f"no value in the column {name}")
    if not len(sheet.labels):
        raise ValueError("it has no rows")


def _distinct(keys: list[str]) -> list[str]:
    values, counts = np.unique(keys, return_counts=True)
    if counts.max() > 1:
        raise ValueError(f"it has {counts.max()} rows for {values[counts.argmax()]}")
    return keys


def read_prior(path: str | os.PathLike[str]) -> Prior:
    """Read a box from the columns ``name``, ``low``, ``high``, and optionally ``log`` and ``fiducial``.

    CAMELS' names for them are read too: ParamName, MinVal, MaxVal, LogFlag and FiducialVal.
    """
    with naming(path):
        sheet = read_sheet(path, _BOX, needed := ("name", "low", "high"))
        _check_filled(sheet, *needed)
        if misnamed := [heading for heading in sheet.others if heading.lower().startswith("log")]:
            raise ValueError(f"it has a column {misnamed[0]}; the one that marks log-sampling is named log")
        names, flags = _distinct(sheet.text("name").tolist()), np.char.lower(_words(sheet, "log"))
        check_rows(~np.isin(flags, _YES + _NO), sheet.labels, "neither yes nor no in the column log")
        low, high, fiducial = (sheet.numbers(name).tolist() for name in ("low", "high", "fiducial"))
        return make_prior(
            dict(zip(names, zip(low, high, strict=True), strict=True)),
            log=[name for name, flag in zip(names, flags, strict=True) if flag in _YES],
            fiducial={name: x for name, x in zip(names, fiducial, strict=True) if not np.isnan(x)},
        )


def read_runs(path: str | os.PathLike[str], prior: Prior) -> Runs:
    """Read a parameter table, whose rows must lie in the box. ``docs/simulators.md`` has its columns."""
    spellings = _KEYS | {"seed": "seed", "fof_group": "fof_group"}
    spellings |= {name.lower(): name for name in prior.names} | {name: name for name in prior.names}
    with naming(path):
        sheet = read_sheet(path, spellings, (*prior.names, "folder", "name", "id"))
        if absent := [name for name in prior.names if name not in sheet.columns]:
            unknown = f" (it has {', '.join(sheet.others)}, which the prior lacks)" * bool(sheet.others)
            raise ValueError(
                f"it has no column for the prior's {absent[0]}; add it, or give your prior{unknown}"
            )
        key, *spare = [name for name in _KEYS.values() if name in sheet.columns] or ["folder, name or id"]
        _check_filled(sheet, key, *prior.names)
        keys, theta = _distinct(_words(sheet, key)), np.column_stack(list(map(sheet.numbers, prior.names)))
        for own, row in zip(keys, theta, strict=True):
            try:
                check_theta(prior, row)
            except ValueError as error:
                raise ValueError(f"in the row for {own} of the table, {error}") from None
        groups = _words(sheet, "fof_group")
        odd = np.array([bool(x) and not x.isdecimal() for x in groups])
        check_rows(odd, sheet.labels, "a fof_group that is not a whole number")
    unused = [name for name in spare if name != "unnamed"] + sheet.others
    return Runs(keys, theta, _words(sheet, "seed"), [int(x) if x else None for x in groups], unused)
