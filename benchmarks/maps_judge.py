"""On a CMD folder: `train` the CNN regressor, then `compare` honest maps and impostors with the test split.

`mock` writes the folder that the documented figures come from.
"""

import time
from pathlib import Path

import jax
import numpy as np
import typer

import gan

app = typer.Typer(add_completion=False)


@app.command()
def mock(folder: Path):
    """15,000 mock maps at 64 x 64."""
    print(gan.mock_maps(jax.random.key(0), folder=folder))


@app.command()
def train(folder: Path, fields: str = "Mgas-HI-B", epochs: int | None = None):
    """Train with the defaults, save FOLDER/FIELDS.h5, and score it on the test simulations."""
    split, start = gan.split_maps(gan.load_maps(folder, fields.split("-"))), time.perf_counter()
    options = {} if epochs is None else {"epochs": epochs}
    regressor = gan.train_regressor(jax.random.key(0), split.train, split.validation, **options)
    print(f"{regressor}: {time.perf_counter() - start:.0f} s with compilation")
    gan.save(folder / f"{fields}.h5", regressor)
    truth = gan.parameter_values(split.test, regressor.parameters)
    mean, std = gan.predict_parameters(regressor, split.test)
    print(
        "test R²", gan.r_squared(truth, mean).round(3), "χ²", (((truth - mean) / std) ** 2).mean(0).round(2)
    )


@app.command()
def compare(folder: Path, out: Path | None = None):
    """Judge new mock simulations at the test parameters, and impostors, with the regressors in FOLDER."""
    split = gan.split_maps(gan.load_maps(folder))
    regressors = [gan.load(path) for path in sorted(folder.glob("*.h5"))]
    key_mock, key_phases, key_copies, key_shuffle, key_collapse = jax.random.split(jax.random.key(1), 5)
    honest = gan.mock_maps(key_mock, params=split.test.params[::15], size=split.test.size)[:]
    targets = [gan.parameter_values(maps, gan.PARAMETERS[:2])[::15] for maps in (split.test, split.train)]
    nearest = np.linalg.norm(targets[0][:, None] - targets[1][None], axis=-1).argmin(1)
    candidates = {
        "new simulations": honest,
        "random phases": gan.randomise_phases(key_phases, gan.fit_scaling(split.train), honest),
        "training copies": gan.augment_maps(
            key_copies, split.train[(15 * nearest[:, None] + range(15)).ravel()]
        ),
        "shuffled fields": gan.shuffle_fields(key_shuffle, honest),
        "collapsed": gan.augment_maps(key_collapse, honest[::15].repeat(15, axis=0)),
    }
    for name, maps in candidates.items():
        start = time.perf_counter()
        comparison = gan.compare_maps(
            maps, split.test, split.train, conditions=gan.PARAMETERS[:2], regressors=regressors
        )
        print(f"\n{name}: {len(comparison.failed)} failed, {time.perf_counter() - start:.0f} s\n{comparison}")
        if out is not None:
            gan.write_report(out / name.replace(" ", "_"), comparison)


if __name__ == "__main__":
    app()
