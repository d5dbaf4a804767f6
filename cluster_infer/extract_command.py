"""The ``extract`` command."""

from pathlib import Path
from typing import Annotated

import typer

from cluster_infer.common.commands import running

__all__ = ["extract"]


def extract(
    simulations: Annotated[
        list[Path], typer.Argument(help="Folders of simulations, or one that holds them.")
    ],
    parameters: Annotated[
        Path, typer.Option(help="Table with the columns folder (or id), each parameter, and optionally seed.")
    ],
    out: Annotated[Path, typer.Option(help="The suite's file; give the same one to resume or to add runs.")],
    prior: Annotated[
        Path | None, typer.Option(help="Table with the columns name, low, high and log; zoomGZ's by default.")
    ] = None,
    catalogues: Annotated[
        Path | None,
        typer.Option(help="Separate tree of group catalogues, with a folder for each simulation."),
    ] = None,
    snapshot: Annotated[
        int | None, typer.Option(help="Its number. By default the last, which must be at z = 0.")
    ] = None,
    inner: Annotated[float, typer.Option(help="Inner edge of the first shell, in physical kpc.")] = 10.0,
    outer: Annotated[float, typer.Option(help="Outer edge of the last shell, in physical kpc.")] = 10_000.0,
    bins: Annotated[int, typer.Option(help="Number of shells, equal in log r.")] = 30,
    solar_metallicity: Annotated[float, typer.Option(help="The Sun's mass fraction of metals.")] = 0.0127,
    xray: Annotated[
        bool, typer.Option(help="Make X-ray profiles, which need a table of emissivities.")
    ] = True,
    emissivity: Annotated[
        Path | None, typer.Option(help="That table. By default APEC's for 0.5 to 2 keV, downloaded once.")
    ] = None,
    skip_failed: Annotated[
        bool,
        typer.Option("--skip-failed", help="Save the suite without the simulations that cannot be read."),
    ] = False,
) -> None:
    """Make a suite from AREPO or IllustrisTNG snapshots and their group catalogues."""
    from cluster_infer.suites.extract import extract_suite
    from cluster_infer.suites.shells import Shells

    with running():
        result = extract_suite(
            simulations,
            parameters,
            out,
            prior=prior,
            catalogues=catalogues,
            snapshot=snapshot,
            shells=Shells(inner, outer, bins),
            solar_metallicity=solar_metallicity,
            xray=xray,
            emissivity=emissivity,
            skip_failed=skip_failed,
            progress=True,
        )
    for folder, group in zip(result.folders, result.groups, strict=True):
        if group:
            typer.echo(f"{folder.name}: took group {group}")
    for folder, reason in result.failed.items():
        typer.echo(f"Skipped {folder.name}: {reason}")
    typer.echo("\n".join([*result.notes, f"Wrote {out}: {result.suite}"]))
