"""The columns of a user's table, through astropy: CSV, whitespace, ECSV or FITS."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

__all__ = ["BLANK", "Sheet", "as_floats", "check_rows", "naming", "read_matrix", "read_sheet"]

BLANK = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--")
_MAX_BYTES, _MAX_LINES, _LONGEST_LINE = 128_000_000, 20_000, 10_000
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)([ed][+-]?\d+)?|inf)", re.IGNORECASE)
_BRACKETS = r"\[.*?\]|\(.*?\)"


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
            if cell not in BLANK and not _NUMBER.fullmatch(cell):
                hint = "; write it with a decimal point and no thousands mark" * ("," in cell)
                raise ValueError(f"{label} has {cell!r} in the column {name}, which is not a number{hint}")
        return np.array([np.nan if x in BLANK else float(x.replace("d", "e")) for x in cells])


def as_floats(values: Any) -> np.ndarray:
    """A float64 array in which masked entries are NaN."""
    return np.ma.filled(np.ma.asarray(values, float), np.nan)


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


def _heading(text: str, spellings: Mapping[str, str]) -> tuple[str | None, str]:
    """The standard name, if any, of a heading such as ``Radius [Mpc]``, and its unit."""
    if name := spellings.get(text) or spellings.get(text.lower()):
        return name, ""
    name, *unit = re.split(r"[(\[]", text, maxsplit=1)
    return spellings.get(re.sub(r"[\s-]+", "_", name.strip().lower())), re.sub(r"[)\]]$", "", "".join(unit))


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


def _find_header(lines: dict[int, str], spellings: Mapping[str, str], needed: Sequence[str]) -> int:
    """The line that names most needed columns and least else. It can be a comment, as NumPy writes it."""

    def rank(i: int) -> tuple[int, bool, int]:
        names = [spellings.get(word) for word in re.findall(r'[^,;|"#\s(\[]+', lines[i].lower())]
        return -len(set(needed) & set(names)), _is_comment(lines[i]), names.count(None)

    if not lines or not rank(header := min(lines, key=rank))[0]:
        raise ValueError(
            f"no line names the columns {', '.join(needed[:4])}. Save it as UTF-8 text, ECSV or FITS"
        )
    return header


def _is_comment(line: str) -> bool:
    return bool(re.match(r'\s*"?#', line))


def _delimited(
    text: list[str], spellings: Mapping[str, str], needed: Sequence[str]
) -> tuple[list[str], list[Any], list[str]]:
    """The headings, the columns as text and the rows' labels. The header's separator is the table's."""
    from astropy.io.ascii import DefaultSplitter

    lines = {i: line for i, line in enumerate(text, 1) if line.strip()}
    if long := [i for i, line in lines.items() if len(line) > _LONGEST_LINE]:
        raise ValueError(f"line {long[0]} is over the limit of {_LONGEST_LINE} characters")
    header = _find_header(lines, spellings, needed)
    lines = {header: lines[header].lstrip("# ")} | {
        i: line for i, line in lines.items() if i != header and not _is_comment(line)
    }
    rows = [re.sub(r'#\s[^"]*("[^"]*"[^"]*)*$', "", line) for line in lines.values()]
    separator = next((x for x in ",;|\t" if x in re.sub(_BRACKETS, "", rows[0]).strip()), " ")
    if separator == " " or "\t\t" in rows[0].strip():
        separator, rows = " ", [" ".join(row.split()) for row in rows]
        # A unit stays with its heading.
        rows[0] = re.sub(rf'(?<![^ ])([^ "(\[]+ ?(?:{_BRACKETS}))(?![^ ])', r'"\1"', rows[0])
    splitter = DefaultSplitter()
    splitter.delimiter, splitter.process_line = separator, None  # Stripping a line would drop empty cells.
    split: list[list[str]] = [next(splitter([row + "\n"]), []) for row in rows]
    headings = split[0][: max(i for i, x in enumerate(split[0]) if x) + 1]
    wanted = [_heading(x, spellings)[0] in needed for x in headings]
    kept = {}
    for line, row, cells in zip(lines, rows, split, strict=True):
        # Above the header, only a row with a number is data. The header comes again where files were joined.
        numbers = (_NUMBER.fullmatch(x) for x, own in zip(cells, wanted, strict=False) if own)
        again = all(x.lower() == y.lower() for x, y in zip_longest(cells, headings, fillvalue=""))
        if again or (line < header and not any(numbers)):
            continue
        if re.search(rf'(^|[{separator}]) *"[^"]*$', row) and row.count('"') % 2:
            raise ValueError(f"a quotation mark is not closed in line {line}")
        if any(cells[len(headings) :]):
            raise ValueError(
                f"line {line} has more cells than the header; quote text that holds {separator!r}"
            )
        kept[f"line {line}"] = cells[: len(headings)]
    columns = zip_longest(headings, *kept.values(), fillvalue="")
    return headings, [np.array(column[1:], object) for column in columns], list(kept)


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
        headings, columns, labels = _delimited(source, spellings, needed)

    sheet = Sheet({}, {}, np.array(labels, str), [])
    for number, (heading, column) in enumerate(zip(headings, columns, strict=True)):
        name, unit = _heading(heading, spellings) if heading or not number else (None, "")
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
        return np.loadtxt([re.sub("[,;]", " ", line) for line in _lines(path)], ndmin=2)
    except (ValueError, TypeError, EOFError, IndexError) as error:
        raise ValueError(f"{source} is not a matrix of numbers without a header: {error}") from error
