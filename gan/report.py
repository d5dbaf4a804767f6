"""A comparison as a folder of tables and figures."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cluster_infer.common.results import save_figure, write_csv
from gan import plots
from gan.evaluation.comparison import Comparison, Score
from gan.evaluation.errors import field_pairs
from gan.maps.dataset import parameter_values

__all__ = ["write_report"]


def _cosmology_rows(comparison: Comparison) -> Iterator[list[Any]]:
    real = comparison.maps["real"]
    first = np.unique(real.simulations, return_index=True)[1]
    for number, values in enumerate(parameter_values(real, comparison.conditions)[first]):
        for kind, fits in comparison.cosmologies["generated"].items():
            for label, pair in field_pairs(real.fields).items():
                yield [
                    *values,
                    kind,
                    label,
                    fits[number][pair],
                    comparison.cosmologies["floor"][kind][number][pair],
                ]


def write_report(folder: str | PathLike[str], comparison: Comparison) -> list[Path]:
    """Write ``scores.csv`` and every figure into ``folder``, and list the files.

    A conditional comparison adds ``cosmologies.csv`` and its figures. Files of the same names are replaced.
    """
    folder, suite = Path(folder).expanduser(), comparison.maps["real"].suite
    tables = {
        "scores": (["score", *Score._fields], [[name, *score] for name, score in comparison.scores.items()])
    }
    figures = {
        "samples": plots.plot_samples(comparison),
        "pdfs": plots.plot_pdfs(comparison),
        "morphology": plots.plot_morphology(comparison),
    }
    for kind in ("log_spectra", "linear_spectra"):
        figures[kind] = plots.plot_spectra(comparison, kind)
        if comparison.conditions:
            figures[f"cosmologies_{kind}"] = plots.plot_cosmologies(comparison, kind)
    if comparison.conditions:
        header = [*comparison.conditions, "spectra", "fields", "r2", "floor"]
        tables["cosmologies"] = header, list(_cosmology_rows(comparison))

    for name, (header, rows) in tables.items():
        write_csv(folder / f"{name}.csv", [*header, "suite"], ([*row, suite] for row in rows))
    for name, figure in figures.items():
        save_figure(folder / f"{name}.png", figure, dpi=100)
    return [*(folder / f"{name}.csv" for name in tables), *(folder / f"{name}.png" for name in figures)]
