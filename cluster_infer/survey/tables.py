"""Read observed stacks from a table with one row for each bin."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable
from os import PathLike
from typing import Any

import numpy as np

from cluster_infer.common.sheets import Sheet, as_floats, check_rows, naming, read_matrix, read_sheet
from cluster_infer.survey.observation import MAX_BINS, MAX_STACKS, Observation, tidy
from cluster_infer.survey.survey import Survey
from cluster_infer.survey.units import profile_name, radius_scale, value_scale

__all__ = ["read_observations"]

_AGREE = 0.05  # Errors and a covariance may differ by the rounding of two digits.
_LOG_SOLAR_MASS = r"dex|log(10)?|m(sun|sol|odot|☉|⊙)|solmass"
_NEEDED, _SETTINGS = ("profile", "radius", "value"), ("stack", "log_mass", "n_halos", "mass_width")
_SPELLINGS = {"err": "error", "radii": "radius", "value_unit": "unit", "n_haloes": "n_halos"} | {
    spelling + end: name
    for name in (*_NEEDED, "error", "covariance", "unit", "radius_unit", *_SETTINGS)
    for spelling in (name, name.replace("_", ""))
    for end in ("", "s")
}


def _read(table: Any) -> Sheet:
    sheet = read_sheet(table, _SPELLINGS, _NEEDED, f", and at most {MAX_BINS} bins are taken")
    if absent := [name for name in _NEEDED if name not in sheet.columns]:
        raise ValueError(
            f"the column {absent[0]} is missing; there are {', '.join([*sheet.columns, *sheet.others])}"
        )
    if odd := [heading for heading in sheet.others if "unit" in heading.lower()]:
        raise ValueError(f"the column {odd[0]!r} is not understood; units go in unit and radius_unit")
    mass_unit = sheet.units.get("log_mass", "")
    if re.sub(_LOG_SOLAR_MASS, "", re.sub(r"[^a-z0-9☉⊙]", "", mass_unit.lower())):
        raise ValueError(f"the column log_mass must be log10 of Msun, but its unit is {mass_unit}")
    if not 0 < len(sheet.labels) <= MAX_BINS:
        raise ValueError(f"it has {len(sheet.labels)} rows, and 1 to {MAX_BINS} are taken")
    for name, column in sheet.columns.items():
        if column.ndim != 1 + (name == "covariance"):
            shape = "a row of the matrix" if name == "covariance" else "one entry"
            raise ValueError(f"each cell of the column {name} must hold {shape}")
    return sheet


def _convert(
    sheet: Sheet, column: str, per_row: str, convert: Callable[..., Any], kinds: np.ndarray
) -> list[Any]:
    """``convert(kind, unit)`` for each row, whose unit is its ``per_row`` cell or else the whole column's."""
    whole, cells, scales = sheet.units.get(column, ""), sheet.text(per_row), []
    for label, kind, cell in zip(sheet.labels, kinds, cells, strict=True):
        try:
            scales.append(convert(kind, str(cell or whole)))
            if cell and whole and convert(kind, whole) != scales[-1]:
                raise ValueError(f"its {per_row} is {cell}, but the column {column} is in {whole}")
        except ValueError as error:
            raise ValueError(f"{label}: {error}") from None
    # A blank among other units could mean the default, or "as above".
    blank = (cells == "") & (not whole) & ~np.isnan(sheet.numbers("value"))
    others = [
        kind for kind, scale in zip(kinds, scales, strict=True) if scale != convert(kind, "") and not whole
    ]
    check_rows(blank & np.isin(kinds, others), sheet.labels, f"a blank {per_row}, where other rows state one")
    return scales


def _covariance(sheet: Sheet, given: Any, scale: np.ndarray, profile: np.ndarray) -> np.ndarray:
    """Of all rows, in the suite's units."""
    error_scale = scale
    if sheet.units.get("error"):
        error_scale = np.array(_convert(sheet, "error", "unit", value_scale, profile))
        unstated = (error_scale != scale) & (not sheet.units["value"])
        check_rows(unstated, sheet.labels, "a unit for its error but none for its value")
    error = sheet.numbers("error") * error_scale
    if "covariance" in sheet.columns:
        if given is not None:
            raise ValueError("it has a covariance column, and another covariance was given")
        given = sheet.columns["covariance"]
    if squared := sheet.units.get("covariance") or str(getattr(given, "unit", None) or ""):
        scale = np.array([value_scale(name, squared, 0.5) for name in profile])
    if given is None:
        if "error" not in sheet.columns:
            raise ValueError("the column error is missing, and there is no covariance")
        return np.diag(error * abs(error))
    matrix = (
        read_matrix(given) if isinstance(given, str | PathLike) else as_floats(getattr(given, "value", given))
    )
    if matrix.shape != (len(scale),) * 2:
        raise ValueError(
            f"the covariance must be {len(scale)} by {len(scale)}, one for each row; got {matrix.shape}"
        )
    matrix = matrix * np.outer(scale, scale)
    differs = abs(np.sqrt(abs(np.diag(matrix))) - error) > _AGREE * error
    check_rows(
        differs, sheet.labels, "an error that is not the root of the covariance's diagonal, in the same order"
    )
    return matrix


def _setting(sheet: Sheet, name: str, given: float | None) -> np.ndarray:
    """A stack's setting in each row: from its column, or else as ``given``."""
    values, option = sheet.numbers(name), f"--{name.replace('_', '-')}"
    if given is None:
        if name not in sheet.columns:
            raise ValueError(f"{name} is not known: give it ({option}), or add a column of that name")
        check_rows(np.isnan(values), sheet.labels, f"no {name}")
        return values
    check_rows(abs(values - given) > 1e-4, sheet.labels, f"a {name} other than the {given:g} that was given")
    return np.full(len(values), given)


def _stacks(
    sheet: Sheet,
    survey: Survey,
    log_mass: float | None,
    n_halos: int | None,
    covariance: Any,
    **conventions: Any,
) -> list[Observation]:
    labels, profile = sheet.labels, np.array([profile_name(x) for x in sheet.text("profile")])
    check_rows(profile == "", labels, "no profile")
    radii = _convert(
        sheet, "radius", "radius_unit", lambda _, unit: radius_scale(unit), np.zeros(len(labels))
    )
    units, factors = map(np.array, zip(*radii, strict=True))
    scale = np.array(_convert(sheet, "value", "unit", value_scale, profile))
    radius, value = sheet.numbers("radius") * factors, sheet.numbers("value") * scale
    bins: dict[str, Any] = {"profile": profile, "radius": radius, "radius_unit": units, "value": value}
    covariance = _covariance(sheet, covariance, scale, profile)

    width = None if "mass_width" in sheet.columns and not survey.mass_width else survey.mass_width
    given = {"log_mass": log_mass, "n_halos": n_halos, "mass_width": width}
    settings = np.column_stack([_setting(sheet, *x) for x in given.items()])
    names = np.array([" ".join(unicodedata.normalize("NFC", x).split()) for x in sheet.text("stack")])
    check_rows((names == "") & (names != "").any(), labels, "no stack")
    stack = np.unique(np.char.lower(names) if names[0] else settings[:, 0], return_inverse=True)[1]
    if stack.max() >= MAX_STACKS:
        raise ValueError(f"it has {stack.max() + 1} stacks, and at most {MAX_STACKS} are taken")
    linked = (abs(covariance) > 0) & (stack[:, None] != stack[None])
    check_rows(linked.any(1), labels, "a covariance with another stack, which is not supported")

    stacks = []
    for rows in (np.flatnonzero(stack == i) for i in range(stack.max() + 1)):
        for name, values in zip(given, settings[rows].T, strict=True):
            check_rows(
                values != values[0], labels[rows], f"another {name} than {labels[rows[0]]} of its stack"
            )
        mass, count, width = settings[rows[0]].tolist()
        observation = Observation(
            dataclasses.replace(survey, mass_width=width),
            mass,
            count,
            **{field: x[rows] for field, x in bins.items()},
            covariance=covariance[np.ix_(rows, rows)],
            name=str(min(names[rows])) or f"log M = {mass:g}" * bool(stack.any()),
            **conventions,
        )
        stacks.append(tidy(observation, labels[rows]))
    return sorted(stacks, key=lambda x: x.log_mass)


def read_observations(
    table: Any,
    survey: Survey,
    log_mass: float | None = None,
    n_halos: int | None = None,
    *,
    covariance: Any = None,
    mass: str = "m200c",
    h: float | None = None,
    unknown_width: bool = False,
) -> list[Observation]:
    """The stacks of a table, lightest first. ``docs/observers.md`` has the format.

    Args:
        table: The path of a CSV, ECSV, FITS or whitespace table, or an astropy table, of at most 2,000 rows.
        survey: How the haloes were stacked. The table's errors replace its noise.
        log_mass: The mean of the members' log10 masses in Msun, unless the table has that column.
        n_halos: The number of members, likewise.
        covariance: A matrix or the path of one, in the order and the units of the table's rows.
        mass: The definition of ``log_mass``: ``"m200c"`` or ``"m500c"``.
        h: The Hubble parameter that the table's kpc, Msun and densities assume, if any.
        unknown_width: Whether to allow for any usual width of the mass bin, unless the table has that column.
    """
    if not isinstance(survey, Survey):
        raise TypeError(f"expected a Survey, such as Survey('geometric'), got {survey!r}")
    with naming(table):
        sheet = _read(table)
        unknown_width &= "mass_width" not in sheet.columns
        return _stacks(
            sheet, survey, log_mass, n_halos, covariance, mass=mass, h=h, unknown_width=unknown_width
        )
