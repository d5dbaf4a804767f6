"""Split a text table into cells, under the header that names the wanted columns.

astropy's reader cannot stand in: it takes a title for data, guesses no semicolons, splits a heading from its
unit, and gives no line numbers.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

__all__ = ["NUMBER", "parse_heading", "split_table"]

NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)([ed][+-]?\d+)?|inf)", re.IGNORECASE)
_BRACKETS = r"\[.*?\]|\(.*?\)"
_COMMENT = re.compile(r'#\s[^"]*("[^"]*"[^"]*)*$')
_LONGEST_LINE = 10_000


def parse_heading(text: str, spellings: Mapping[str, str]) -> tuple[str | None, str]:
    """The standard name, if any, of a heading such as ``Radius [Mpc]``, and its unit."""
    if name := spellings.get(text) or spellings.get(text.lower()):
        return name, ""
    name, *unit = re.split(r"[(\[]", text, maxsplit=1)
    return spellings.get(re.sub(r"[\s-]+", "_", name.strip().lower())), re.sub(r"[)\]]$", "", "".join(unit))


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


def _has_hole(header: str, row: str) -> bool:
    """Whether a row of aligned columns is blank under a heading, and goes on after it."""
    row = _COMMENT.sub("", row).expandtabs().rstrip()
    headings = re.finditer(rf'"[^"]*"|[^\s#(\[]+(?: ?(?:{_BRACKETS}))?', header.expandtabs())
    return any(row[max(x.start() - 1, 0) : x.end() + 1].isspace() for x in headings)


def split_table(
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
    rows = [_COMMENT.sub("", line) for line in lines.values()]
    separator = next((x for x in ",;|\t" if x in re.sub(_BRACKETS, "", rows[0]).strip()), " ")
    if separator == " " or "\t\t" in rows[0].strip():
        separator, rows = " ", [" ".join(row.split()) for row in rows]
        # A unit stays with its heading.
        rows[0] = re.sub(rf'(?<![^ ])([^ "(\[]+ ?(?:{_BRACKETS}))(?![^ ])', r'"\1"', rows[0])
    splitter = DefaultSplitter()
    splitter.delimiter, splitter.process_line = separator, None  # Stripping a line would drop empty cells.
    split: list[list[str]] = [next(splitter([row + "\n"]), []) for row in rows]
    headings = split[0][: max(i for i, x in enumerate(split[0]) if x) + 1]
    wanted = [parse_heading(x, spellings)[0] in needed for x in headings]
    kept = {}
    for line, row, cells in zip(lines, rows, split, strict=True):
        # Above the header, only a row with a number is data. The header comes again where files were joined.
        numbers = (NUMBER.fullmatch(x) for x, own in zip(cells, wanted, strict=False) if own)
        again = all(x.lower() == y.lower() for x, y in zip_longest(cells, headings, fillvalue=""))
        if again or (line < header and not any(numbers)):
            continue
        if re.search(rf'(^|[{separator}]) *"[^"]*$', row) and row.count('"') % 2:
            raise ValueError(f"a quotation mark is not closed in line {line}")
        if any(cells[len(headings) :]):
            raise ValueError(
                f"line {line} has more cells than the header; quote text that holds {separator!r}"
            )
        if separator == " " and len(cells) < len(headings) and _has_hole(text[header - 1], text[line - 1]):
            raise ValueError(f"line {line} has a blank cell, which spaces cannot mark; write nan there")
        kept[f"line {line}"] = cells[: len(headings)]
    columns = zip_longest(headings, *kept.values(), fillvalue="")
    return headings, [np.array(column[1:], object) for column in columns], list(kept)
