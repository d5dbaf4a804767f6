"""The ``cluster-infer`` command. It imports the numerical code only to run it, so that help is instant."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

__all__ = ["app"]

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)

Source = Annotated[str, typer.Option(help="zoomgz, mock, a folder of the published files, or a saved suite.")]
Out = Annotated[Path, typer.Option(help="Folder for the results; those of an earlier run are replaced.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seed of the simulations and the training.")]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, FloatingPointError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


@app.callback()
def main() -> None:
    """Infer cosmology and galaxy-formation physics from stacked galaxy cluster profiles."""


@app.command()
def demo(
    out: Out,
    suite: Source = "zoomgz",
    statistic: Annotated[
        str, typer.Option(help="How haloes are stacked: geometric, mean or median.")
    ] = "geometric",
    seed: Seed = 0,
) -> None:
    """Fit and train on most islands of a suite, and score the posteriors of the rest."""
    from cluster_infer.reports import run_demo

    with _plain_errors():
        run_demo(suite, out.expanduser(), statistic, seed)
