"""The GAN's quality on the mock: `python benchmarks/gan_quality.py FOLDER`.

It trains with the defaults, and judges the result on new mock simulations with a CNN trained apart. Each
stage is kept in FOLDER, so a second call only does what is missing.
"""

from pathlib import Path

import jax
import typer

import gan
from gan.training.memory import reusing_memory


def mock(folder: Path, seed: int, simulations: int):
    if not folder.exists():
        gan.mock_maps(jax.random.key(seed), simulations, folder=folder)
    return gan.load_maps(folder)


def main(
    folder: Path,
    recipe: str = "default",
    minutes: float | None = None,
    steps: int | None = None,
    cnn: bool = True,
):
    """With --minutes, a run of that length at the default's width: the way to compare the recipes."""
    split, key = gan.split_maps(mock(folder / "mock", 0, 1000)), jax.random.key(0)
    run = folder / (
        recipe + (f"_{minutes:g}_minutes" if minutes else "") + (f"_{steps}_steps" if steps else "")
    )
    model = gan.train(
        key, split, recipe=recipe, minutes=minutes, steps=steps, width=16, folder=run, progress=True
    )
    print(model, f"{model.history['step'][-1]:.0f} steps in {model.history['minutes'][-1]:.1f} minutes")

    judge = folder / "mock" / "Mgas-HI-B.h5"
    if cnn and not judge.exists():
        gan.save(judge, gan.train_regressor(key, split.train, split.validation))
    # Many simulations with three maps each give lower floors than the split's own 100 with fifteen.
    test = gan.select_maps(mock(folder / "test", 2, 1200), slice(None, None, 5))
    comparison = gan.evaluate(
        key, model, split._replace(test=test), regressors=[gan.load(judge)] if cnn else []
    )
    gan.write_report(run / "report", comparison)
    print(comparison)


if __name__ == "__main__":
    with reusing_memory(whole_process=True):  # As the command does.
        typer.run(main)
