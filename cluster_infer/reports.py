"""What the commands write and print."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from cluster_infer.common.moments import Metrics
from cluster_infer.common.storage import atomic_path
from cluster_infer.common.tables import write_csv
from cluster_infer.files import save
from cluster_infer.inference.posterior import score
from cluster_infer.plots.checks import plot_coverage, plot_profiles, plot_recovery
from cluster_infer.plots.studies import plot_study
from cluster_infer.studies.catalogue import STUDIES, make_setup
from cluster_infer.studies.holdout import Holdout, hold_out
from cluster_infer.studies.study import Study
from cluster_infer.suites.load import load_suite
from cluster_infer.suites.suite import island_folds
from cluster_infer.survey.survey import Survey

__all__ = [
    "make_console",
    "prepare_folder",
    "report_search",
    "report_studies",
    "run_demo",
    "save_figure",
    "save_study",
]

_MIN_STACKS = 3


def make_console() -> Console:
    """Standard output, on which users' text is printed as it is."""
    return Console(markup=False, highlight=False, emoji=False)


def prepare_folder(out: Path) -> None:
    """Fail before the long work if nothing can be written."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise OSError(f"cannot write into the folder {out}: {error.strerror}") from error


def save_figure(path: Path, figure: Figure) -> None:
    """Write a figure atomically."""
    with atomic_path(path) as scratch:
        figure.savefig(scratch)


def _print_scores(result: Holdout, scores: dict[str, Metrics]) -> None:
    console, held, haloes = make_console(), result.held, scores["haloes"]
    console.print(f"\n{'MOCK DATA: ' * held.layout.mock}{held.layout.source}")
    console.print(
        f"Trained on {len(result.emulator.inputs)} haloes; scored on {len(held)} haloes "
        f"and {len(result.stacks.theta)} stacks from other islands."
    )
    if flagged := int(np.sum(result.halo_posterior.flagged)):
        console.print(f"Flagged as unlike the training data, and still scored: {flagged} of the haloes.")
    table = Table("parameter", box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    for heading in ("r", "rmse", "epsilon", "chi2", "in 1σ"):
        table.add_column(f" {heading}", justify="right")
    constrained = result.halo_posterior.constrained.mean(0) > 0.5
    for i in np.argsort(-haloes.r):
        numbers = (
            f" {haloes.r[i]:.2f}",
            f" {haloes.rmse[i]:.3g}",
            f"{haloes.epsilon[i]:.2f}",
            f" {haloes.chi2[i]:.2f}",
        )
        table.add_row(
            held.prior.names[i] + " *" * bool(not constrained[i]), *numbers, f"{haloes.coverage68[i]:.0%}"
        )
    console.print(table)
    console.print("* Mostly unconstrained by one halo: the posterior is close to the prior.")
    console.print("chi2 is 1 for calibrated error bars; a flat prior holds 58% within 1σ.")
    for label, metrics in scores.items():
        console.print(
            f"{label.capitalize()}: mean r {metrics.r.mean():.2f}, median chi2 {np.median(metrics.chi2):.2f}"
        )


def run_demo(source: str, out: Path, statistic: str, seed: int) -> None:
    """Hold out a fifth of the islands, run the main job, and report on it."""
    Survey(statistic)
    suite = load_suite(source)
    survey = Survey(
        statistic, profiles=[name for name in suite.layout.names if name not in suite.layout.signed]
    )
    prepare_folder(out)
    result = hold_out(jax.random.key(seed), suite, survey, island_folds(suite) == 0, progress=True)
    cases = {"haloes": (result.halo_posterior, result.held.theta)}
    if len(result.stacks.theta) >= _MIN_STACKS:
        cases["stacks"] = (result.stack_posterior, result.stacks.theta)
    scores = {label: score(*case) for label, case in cases.items()}
    _print_scores(result, scores)

    save(out / "emulator.h5", result.emulator)
    save(out / "network.h5", result.network)
    save(out / "posterior.h5", result.halo_posterior)
    rows = [
        (label, *row, suite.layout.source)
        for label, metrics in scores.items()
        for row in zip(suite.prior.names, *metrics, strict=True)
    ]
    write_csv(out / "scores.csv", ("variant", "parameter", *Metrics._fields, "source"), rows)
    save_figure(out / "profiles.png", plot_profiles(result.emulator, result.held))
    save_figure(out / "recovery.png", plot_recovery(*cases["haloes"]))
    save_figure(
        out / "coverage.png",
        plot_coverage({f"{len(case[1])} held-out {label}": case for label, case in cases.items()}),
    )
    make_console().print(f"Scores, figures and the fitted models are in {out}", soft_wrap=True)


def save_study(out: str | Path, study: Study) -> None:
    """Write ``NAME.csv``, and the figures as PNG and PDF, into the folder ``out``.

    Each variant's name in the table begins with the recipe, and says so if the data are mock.
    """
    layout, out = study.layout, Path(out)
    origin = "mock " * layout.mock + (f"{study.recipe} recipe: " if study.recipe != "both" else "")
    rows: list[tuple[Any, ...]]
    if study.curves:
        header = "variant", "parameter", "parameter_value", "profile", "radius", "value"
        rows = [
            (
                origin + "typical halo",
                layout.prior.names[i],
                study.curves.values[i, step],
                name,
                radii[j],
                value,
            )
            for name, radii in zip(layout.names, layout.radii, strict=True)
            for (i, step, j), value in np.ndenumerate(study.curves.profiles[name])
        ]
    else:
        header = "variant", "parameter", "r", "rmse", "epsilon", "chi2"
        rows = [
            (origin + label, *row)
            for label, metrics in study.metrics.items()
            for row in zip(layout.prior.names, *metrics[:4], strict=True)
        ]
    write_csv(out / f"{study.name}.csv", header, rows)
    for stem, figure in plot_study(study).items():
        save_figure(out / f"{stem}.png", figure)
        figure.set_layout_engine("none")  # The layout is found, and finding it is most of the work.
        save_figure(out / f"{stem}.pdf", figure)


def _print_study(study: Study) -> None:
    console = make_console()
    console.print(
        f"\n{study.name}: {'MOCK DATA: ' * study.layout.mock}{study.layout.source}\n{study.caveat}",
        soft_wrap=True,
    )
    table = Table("variant", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("mean r", "lowest r", "highest r", "median chi2"):
        table.add_column(heading, justify="right")
    for label, metrics in study.metrics.items():
        r = metrics.r
        table.add_row(
            label, *(f"{x:.3f}" for x in (r.mean(), r.min(), r.max())), f"{np.median(metrics.chi2):.3g}"
        )
    if study.metrics:
        console.print(table)


def report_studies(name: str, source: str, out: Path, seed: int, recipe: str | None, **settings: Any) -> None:
    """Run one study or ``"all"``; under ``"all"``, a study with a recipe of its own keeps it."""
    suite, key = load_suite(source), jax.random.key(seed)
    recipes = {x: None if STUDIES[x].recipe else recipe for x in STUDIES} if name == "all" else {name: recipe}
    setups = [make_setup(key, x, suite, recipes[x], progress=True, **settings) for x in recipes]
    prepare_folder(out)
    for setup in setups:
        study = STUDIES[setup.name].run(setup)
        _print_study(study)
        save_study(out, study)
    make_console().print(f"Tables and figures are in {out}", soft_wrap=True)


def report_search(
    source: str, out: Path, seed: int, recipe: str, points: int, epochs: int, trials: int
) -> None:
    """Search on the training and validation sets of ``headline``, and print the best settings as options."""
    import optuna

    from cluster_infer.studies.search import search_training

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    key, suite = jax.random.key(seed), load_suite(source)
    setup = make_setup(key, "headline", suite, recipe, False, points, True, epochs=epochs)
    prepare_folder(out)
    train, validation, _ = setup.tables()
    search = search_training(
        key,
        suite.prior,
        train,
        validation,
        trials=trials,
        epochs=epochs,
        storage=out / "search.log",
        progress=True,
    )
    options = " ".join(
        f"--{name.replace('_', '-')} {value:.3g}" for name, value in search.best_params.items()
    )
    make_console().print(
        f"{'MOCK DATA: ' * suite.layout.mock}{suite.layout.source}; {recipe} recipe\n"
        f"Lowest validation loss: {search.best_value:.2f}. To use these settings, give cluster-infer study\n"
        f"{options} --epochs {epochs}",
        soft_wrap=True,
    )
