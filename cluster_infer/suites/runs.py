"""The text tables that describe a set of simulations: their parameters, and the box that holds them."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cluster_infer.parameters import Prior, check_theta, make_prior

__all__ = ["Runs", "read_prior", "read_runs"]

_MAX_BYTES = 20_000_000
_KEYS = ("folder", "name", "id", "")
_FORM = "the first line must name the columns, separated by commas, tabs or spaces"
_BLANKS = {"", "nan", "na", "n/a", "#n/a", "none", "null", "-", "--"}
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}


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


def _text(value: Any) -> str:
    """A cell as text, in which 7 and 7.0 are the same, and so are all the ways of leaving it blank."""
    text = str(value).strip()
    return "" if text.lower() in _BLANKS else re.sub(r"^(\d+)\.0*$", r"\1", text)


class _Table:
    """Columns of text, found by name in any letter case. Errors name the file, the row and the column."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from astropy.table import Table

        self.path = Path(path).expanduser()
        if self.path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"{path} is larger than the {_MAX_BYTES // 10**6} MB that a table may have")
        try:
            table = Table.read(self.path, format="ascii", encoding="utf-8-sig")
        except (ValueError, IndexError) as error:
            raise ValueError(f"{path} is not a UTF-8 table with rows of equal length; {_FORM}") from error
        cells = zip(*(map(_text, column.tolist()) for column in table.columns.values()), strict=True)
        self.rows = [row for row in cells if any(row)]
        # astropy takes a header with an unnamed column, such as pandas' index, for a row.
        names = self.rows.pop(0) if self.rows and table.colnames[0] == "col1" else table.colnames
        self.unused = {i: x.strip() for i, x in enumerate(names) if x or any(row[i] for row in self.rows)}
        if not self.rows:
            raise ValueError(f"{path} has no rows")

    def take(self, *names: str, kind: Callable[[str], Any] = str, optional: bool = False) -> list[Any]:
        """The first column that has one of the ``names``; an absent optional one is empty throughout."""
        for name in names:
            exact = [i for i, header in self.unused.items() if header == name]
            found = exact or [i for i, header in self.unused.items() if header.lower() == name.lower()]
            if found:
                header = self.unused.pop(found[0])
                return [self._cell(row, found[0], header, kind) for row in range(len(self.rows))]
        if optional:
            return [kind("")] * len(self.rows)
        raise ValueError(
            f"{self.path} has no column {' or '.join(filter(None, names))} among "
            f"{str(list(self.unused.values()))[:200]}; {_FORM}"
        )

    def _cell(self, row: int, column: int, header: str, kind: Callable[[str], Any]) -> Any:
        try:
            return kind(self.rows[row][column])
        except (ValueError, KeyError):
            cell = repr(self.rows[row][column]) if self.rows[row][column] else "no value"
            raise ValueError(f"data row {row + 1} of {self.path} has {cell} in the column {header}") from None

    def check_repeats(self, *names: str) -> None:
        """Raise if a column that was taken is there again; astropy adds _1 to the second one's name."""
        left = {header.lower().removesuffix("_1") for header in self.unused.values()}
        if twice := [name for name in names if name.lower() in left]:
            raise ValueError(f"{self.path} has two columns named {twice[0]}")

    def check_distinct(self, keys: list[str]) -> None:
        """Raise if two rows have one key."""
        values, counts = np.unique(keys, return_counts=True)
        if counts.max() > 1:
            raise ValueError(f"{self.path} has {counts.max()} rows for {values[counts.argmax()]}")


def _filled(text: str) -> str:
    if not text:
        raise ValueError
    return text


def read_prior(path: str | os.PathLike[str]) -> Prior:
    """Read a box from the columns ``name``, ``low``, ``high``, and optionally ``log`` and ``fiducial``.

    CAMELS' names for them are read too: ParamName, MinVal, MaxVal, LogFlag and FiducialVal.
    """
    table = _Table(path)
    names = table.take("name", "parameter", "ParamName", kind=_filled)
    low, high = (
        table.take("low", "min", "MinVal", kind=float),
        table.take("high", "max", "MaxVal", kind=float),
    )
    log = table.take("log", "LogFlag", kind=lambda x: _FLAGS[x.lower()], optional=True)
    fiducial = table.take("fiducial", "FiducialVal", kind=lambda x: float(x) if x else None, optional=True)
    table.check_repeats("name", "low", "high", "log", "fiducial")
    table.check_distinct(names)
    if misnamed := [header for header in table.unused.values() if header.lower().startswith("log")]:
        raise ValueError(f"{path} has a column {misnamed[0]}; the one that marks log-sampling is named log")
    return make_prior(
        dict(zip(names, zip(low, high, strict=True), strict=True)),
        log=[name for name, flag in zip(names, log, strict=True) if flag],
        fiducial={name: value for name, value in zip(names, fiducial, strict=True) if value is not None},
    )


def read_runs(path: str | os.PathLike[str], prior: Prior) -> Runs:
    """Read a parameter table, whose rows must lie in the box. ``docs/simulators.md`` has its columns."""
    table = _Table(path)
    keys = [str(int(key)) if key.isdecimal() else key for key in table.take(*_KEYS, kind=_filled)]
    table.check_distinct(keys)
    present = {header.lower() for header in table.unused.values()}
    if absent := [name for name in prior.names if name.lower() not in present]:
        raise ValueError(
            f"the first line of {path} has no column for the prior's {absent[0]}; add it, or give your prior"
        )
    theta = np.array([table.take(name, kind=float) for name in prior.names]).T
    for key, row in zip(keys, theta, strict=True):
        try:
            check_theta(prior, row)
        except ValueError as error:
            raise ValueError(f"in the row for {key} of {path}, {error}") from None
    seeds = table.take("seed", optional=True)
    groups = table.take("fof_group", kind=lambda x: int(x) if x else None, optional=True)
    table.check_repeats(*prior.names, "seed", "fof_group")
    return Runs(keys, theta, seeds, groups, list(filter(None, table.unused.values())))
