"""The columns of an observer's file, through astropy: CSV, whitespace, ECSV or FITS."""

import re
import warnings
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cluster_infer.survey.observation import MAX_BINS, as_floats

__all__ = ["Sheet", "read_matrix", "read_sheet"]

_MAX_BYTES, _MAX_LINES, _MAX_COLUMNS, _LONGEST_LINE = 128_000_000, 10 * MAX_BINS, 100, 5000
_FITS = {".fits", ".fit", ".fts"}
_NEEDED = ("profile", "radius", "value")
_KNOWN = (
    *_NEEDED,
    "error",
    "covariance",
    "unit",
    "radius_unit",
    "stack",
    "log_mass",
    "n_halos",
    "mass_width",
)
_SPELLINGS = {"err": "error", "radii": "radius", "value_unit": "unit", "n_haloes": "n_halos"}
_SPELLINGS |= {name.replace("_", "") + end: name for name in _KNOWN for end in ("", "s")}
_SPELLINGS["radius_units"] = "radius_unit"
_BLANK = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--")
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)([ed][+-]?\d+)?|inf)")


class Sheet(NamedTuple):
    """The known ``columns`` without blank rows, the ``units`` of whole columns, and row ``labels``."""

    columns: dict[str, Any]
    units: dict[str, str]
    labels: np.ndarray

    def text(self, name: str) -> np.ndarray:
        """A column as stripped text; empty where blank or absent."""
        return _text(self.columns.get(name, [""] * len(self.labels)))

    def numbers(self, name: str) -> np.ndarray:
        """A column as float64; NaN where blank or absent."""
        if name in self.columns and self.columns[name].dtype.kind in "fiu":
            return as_floats(self.columns[name])
        cells = [x.lower().replace("−", "-") for x in self.text(name)]
        for label, cell in zip(self.labels, cells, strict=True):
            if cell not in _BLANK and not _NUMBER.fullmatch(cell):
                hint = "; write it with a decimal point and no thousands mark" * ("," in cell)
                raise ValueError(f"{label} has {cell!r} in the column {name}, which is not a number{hint}")
        return np.array([np.nan if x in _BLANK else float(x.replace("d", "e")) for x in cells])


def _text(column: Any) -> np.ndarray:
    cells = np.ma.asarray(column).tolist()
    return np.array(
        [("" if x is None else x.decode() if isinstance(x, bytes) else str(x)).strip() for x in cells], str
    )


def _heading(text: str) -> tuple[str, str]:
    """The column that a heading such as ``Radius [Mpc]`` names, and its unit."""
    name, *unit = re.split(r"[(\[]", text.strip(), maxsplit=1)
    name = re.sub(r"[\s-]+", "_", name.strip().lower())
    return _SPELLINGS.get(name, name), re.sub(r"[)\]]$", "", "".join(unit))


def _open(source: str | PathLike[str]) -> Path:
    if not (path := Path(source).expanduser()).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {_MAX_BYTES // 10**6} MB")
    return path


def _lines(path: Path) -> list[str]:
    # Only comments and labels can hold other encodings' letters without an error later.
    lines = path.read_text("utf-8-sig", errors="replace").split("\n", _MAX_LINES)
    if len(lines) > _MAX_LINES:
        raise ValueError(f"it has over {_MAX_LINES} lines, and at most {MAX_BINS} bins are taken")
    return lines


def _find_header(lines: dict[int, str], comments: set[int]) -> int:
    """The line that names the columns and least else. It can be a comment, as NumPy writes it."""
    words = {i: [_heading(x)[0] for x in re.split(r'[,;|"#\s]+', line) if x] for i, line in lines.items()}
    if not (headers := [i for i in lines if set(_NEEDED) <= set(words[i])]):
        raise ValueError(
            f"no line names the columns {', '.join(_NEEDED)}. Save it as UTF-8 text, ECSV or FITS"
        )
    return min(headers, key=lambda i: (i in comments, sum(x not in _KNOWN for x in words[i])))


def _delimited(text: list[str]) -> tuple[list[str], list[Any], np.ndarray]:
    """The headings, the columns as text and the line numbers. The header's separator is the table's."""
    from astropy.table import Table

    lines = {i: line for i, line in enumerate(text, 1) if line.strip()}
    if long := [i for i, line in lines.items() if len(line) > _LONGEST_LINE]:
        raise ValueError(f"line {long[0]} is over the limit of {_LONGEST_LINE} characters")
    comments = {i for i, line in lines.items() if re.match(r'\s*"?#', line)}
    header = _find_header(lines, comments)
    lines = {header: lines[header].lstrip("# ")} | {
        i: lines[i] for i in sorted(set(lines) - comments - {header})
    }
    rows = [re.sub(r"#\s.*", "", line) for line in lines.values()]
    separator = next((x for x in ",;|\t" if x in re.sub(r"\[.*?\]|\(.*?\)", "", rows[0]).strip()), " ")
    if separator == " " or "\t\t" in rows[0].strip():
        separator, rows = " ", [" ".join(row.split()) for row in rows]
    width = min(max(row.count(separator) for row in rows), _MAX_COLUMNS) + 2
    # A first cell of line numbers keeps astropy from dropping empty leading cells, or a row unnoticed.
    numbered = [f"{i}{separator}{row}" for i, row in zip(lines, rows, strict=True)]
    options = {"delimiter": separator, "guess": False, "fast_reader": False, "converters": {"*": str}}
    table = Table.read([separator.join(map(str, range(width))), *numbered], format="ascii.csv", **options)
    if len(table) < len(rows):
        joined = min(set(lines) - set(map(int, table["0"])))
        raise ValueError(f"a quotation mark is not closed before line {joined}")
    cells = np.array([_text(column) for column in table.itercols()]).T
    headings, line, cells = cells[0, 1:].tolist(), cells[1:, 0].astype(int), cells[1:, 1:]
    names = [_heading(x)[0] for x in headings]
    # Above the header, only a row with a radius is data. The header comes again where files were joined.
    radius = cells[:, names.index("radius") if "radius" in names else 0]
    kept = (line > header) | np.array([bool(_NUMBER.fullmatch(x.lower())) for x in radius], bool)
    kept &= (np.char.lower(cells) != np.char.lower(headings)).any(1)
    if (extra := kept & (cells[:, max(i for i, x in enumerate(headings) if x) + 1 :] != "").any(1)).any():
        raise ValueError(
            f"line {line[extra][0]} has more cells than the header; quote text that holds {separator!r}"
        )
    return headings, list(cells[kept].T), np.char.add("line ", line[kept].astype(str))


def read_sheet(source: Any) -> Sheet:
    """Read a file, or take an astropy table. Columns with other names are ignored."""
    from astropy.table import Table

    with warnings.catch_warnings(action="ignore"):
        if not isinstance(source, Table):
            if _FITS & set(map(str.lower, (path := _open(source)).suffixes[-2:])):
                source = Table.read(path, format="fits")
            elif "%ECSV" in "".join((source := _lines(path))[:5]):
                source = Table.read([line for line in source if line.strip()], format="ascii.ecsv")
    if len(source) > _MAX_LINES:
        raise ValueError(f"it has {len(source)} rows, and at most {MAX_BINS} bins are taken")
    if isinstance(source, Table):
        headings, columns = source.colnames, list(Table(source).itercols())
        labels = np.char.add("row ", np.arange(1, len(source) + 1).astype(str))
    else:
        headings, columns, labels = _delimited(source)

    known, units = {}, {}
    for heading, column in zip(headings, columns, strict=True):
        name, unit = _heading(heading)
        if name in known:
            raise ValueError(f"the column {name} appears twice")
        if name in _KNOWN:
            if column.ndim != 1 + (name == "covariance"):
                shape = "a row of the matrix" if name == "covariance" else "one entry"
                raise ValueError(f"each cell of the column {name} must hold {shape}")
            units[name] = str(getattr(column, "unit", None) or unit)
            known[name] = np.ma.array(np.asarray(column), mask=np.ma.getmaskarray(column))
        elif "unit" in name:
            raise ValueError(f"the column {heading!r} is not understood; units go in unit and radius_unit")
    if absent := [name for name in _NEEDED if name not in known]:
        raise ValueError(f"the column {absent[0]} is missing; there are {', '.join(filter(None, headings))}")
    filled = np.any([~np.isin(np.char.lower(_text(known[name])), _BLANK) for name in _NEEDED], axis=0)
    if not 0 < filled.sum() <= MAX_BINS:
        raise ValueError(f"it has {filled.sum()} rows, and 1 to {MAX_BINS} are taken")
    return Sheet({name: column[filled] for name, column in known.items()}, units, labels[filled])


def read_matrix(source: str | PathLike[str]) -> np.ndarray:
    """A matrix from a ``.npy`` file, a FITS image, or lines of numbers."""
    from astropy.io import fits

    path = _open(source)
    try:
        if path.suffix.lower() in _FITS:
            return as_floats(fits.getdata(path))
        if path.suffix.lower() == ".npy":
            return as_floats(np.load(path))
        return np.loadtxt([re.sub("[,;]", " ", line) for line in _lines(path)], ndmin=2)
    except (ValueError, TypeError, EOFError, IndexError) as error:
        raise ValueError(f"{path} is not a matrix of numbers without a header: {error}") from error
