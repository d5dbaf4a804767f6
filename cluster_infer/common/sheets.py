"""The named columns of a user's table: text, ECSV or FITS."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cluster_infer.common.delimited import NUMBER, parse_heading, split_table

__all__ = ["BLANK", "Sheet", "as_floats", "check_rows", "naming", "read_matrix", "read_sheet"]

BLANK = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--")
_MAX_BYTES, _MAX_LINES = 128_000_000, 20_000


class Sheet(NamedTuple):
    """A table without its blank rows.

    Attributes:
        columns: Those that were asked for, by their standard names.
        units: Of whole columns; empty if not stated.
        labels: The line or row of each entry, for messages.
        others: The headings of the remaining columns.
    """

    columns: dict[str, Any]
    units: dict[str, str]
    labels: np.ndarray
    others: list[str]

    def text(self, name: str) -> np.ndarray:
        """A column as stripped text; empty where blank or absent."""
        return _text(self.columns.get(name, [""] * len(self.labels)))

    def filled(self, name: str) -> np.ndarray:
        """Whether each cell of a column holds more than a mark for a missing value."""
        return ~np.isin(np.char.lower(self.text(name)), BLANK)

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64; NaN where blank or absent."""
        if name in self.columns and self.columns[name].dtype.kind in "fiu":
            return as_floats(self.columns[name])
        cells = [x.lower().replace("−", "-") for x in self.text(name)]
        for label, cell in zip(self.labels, cells, strict=True):
            if cell not in BLANK and not NUMBER.fullmatch(cell):
                hint = "; write it with a decimal point and no thousands mark" * ("," in cell)
                raise ValueError(f"{label} has {cell!r} in the column {name}, which is not a number{hint}")
        return np.array([np.nan if x in BLANK else float(x.replace("d", "e")) for x in cells])


def as_floats(values: Any) -> np.ndarray:
    """A float64 copy in which masked entries are NaN."""
    return np.array(np.ma.filled(np.ma.asarray(values, float), np.nan))


def check_rows(bad: Any, labels: Sequence[str] | np.ndarray, problem: str) -> None:
    """Raise if any row is ``bad``, naming the first."""
    if bad.any():
        others = f" (as do {bad.sum() - 1} more)" * bool(bad.sum() > 1)
        raise ValueError(f"{labels[int(bad.argmax())]} has {problem}{others}")


@contextmanager
def naming(source: Any) -> Iterator[None]:
    """Errors in this block become one line that names the table."""
    try:
        yield
    except FileNotFoundError:
        raise
    except (ValueError, OSError) as error:
        name = source if isinstance(source, str | PathLike) else "the table"
        raise ValueError(f"{name}: {' '.join(str(error).split())}") from error


def _text(column: Any) -> np.ndarray:
    cells = np.ma.asarray(column).tolist()
    return np.array(
        [("" if x is None else x.decode() if isinstance(x, bytes) else str(x)).strip() for x in cells], str
    )


def _open(source: str | PathLike[str]) -> Path:
    if not (path := Path(source).expanduser()).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it is over the limit of {_MAX_BYTES // 10**6} MB")
    return path


def _is_fits(path: Path) -> bool:
    return bool({".fits", ".fit", ".fts"} & set(map(str.lower, path.suffixes[-2:])))


def _lines(path: Path, limit: str = "") -> list[str]:
    # Only comments and labels can hold other encodings' letters without an error later.
    lines = path.read_text("utf-8-sig", errors="replace").split("\n", _MAX_LINES)
    if len(lines) > _MAX_LINES:
        raise ValueError(f"it has over {_MAX_LINES} lines{limit}")
    return lines


def read_sheet(source: Any, spellings: Mapping[str, str], needed: Sequence[str], limit: str = "") -> Sheet:
    """Read a file, or take an astropy table.

    Args:
        source: A path or a table.
        spellings: ``{heading: standard name}`` of the columns to take, in lower case unless case matters.
        needed: The standard names by which to find the header. Whether each is there is for the caller.
        limit: Words to add if there are too many lines.
    """
    from astropy.table import Table

    with warnings.catch_warnings(action="ignore"):
        if not isinstance(source, Table):
            if _is_fits(path := _open(source)):
                source = Table.read(path, format="fits")
            elif "%ECSV" in "".join((source := _lines(path, limit))[:5]):
                source = Table.read([line for line in source if line.strip()], format="ascii.ecsv")
    if len(source) > _MAX_LINES:
        raise ValueError(f"it has {len(source)} rows{limit}")
    if isinstance(source, Table):
        headings, columns = [x.strip() for x in source.colnames], list(Table(source).itercols())
        labels = [f"row {i + 1}" for i in range(len(source))]
    else:
        headings, columns, labels = split_table(source, spellings, needed)

    sheet = Sheet({}, {}, np.array(labels, str), [])
    for number, (heading, column) in enumerate(zip(headings, columns, strict=True)):
        name, unit = parse_heading(heading, spellings) if heading or not number else (None, "")
        if name is None:
            sheet.others.extend(filter(None, [heading]))
            continue
        if name in sheet.columns:
            raise ValueError(f"the column {name} appears twice")
        if name in needed and column.ndim != 1:
            raise ValueError(f"each cell of the column {name} must hold one entry")
        sheet.units[name] = str(getattr(column, "unit", None) or "") or unit
        sheet.columns[name] = np.ma.array(np.asarray(column), mask=np.ma.getmaskarray(column))
    filled = np.any([sheet.filled(name) for name in needed], axis=0)
    return sheet._replace(
        columns={name: column[filled] for name, column in sheet.columns.items()}, labels=sheet.labels[filled]
    )


def read_matrix(source: str | PathLike[str]) -> np.ndarray:
    """A matrix from a ``.npy`` file, a FITS image, or lines of numbers."""
    from astropy.io import fits

    try:
        if _is_fits(path := _open(source)):
            return as_floats(fits.getdata(path))
        if path.suffix.lower() == ".npy":
            return as_floats(np.load(path))
        # Beside semicolons, a comma is a decimal one.
        lines = [line.replace(";" if ";" in line.partition("#")[0] else ",", " ") for line in _lines(path)]
        with warnings.catch_warnings(action="error", category=UserWarning):
            return np.loadtxt(lines, ndmin=2, quotechar='"')
    except (ValueError, TypeError, EOFError, IndexError, UserWarning) as error:
        raise ValueError(f"{source} is not a matrix of numbers without a header: {error}") from error
