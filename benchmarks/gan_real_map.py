"""The one real 256² CMD map through every command: `python benchmarks/gan_real_map.py FOLDER`.

Its rolls, turns and flips stand for ten simulations. So this shows that real values break nothing, and says
nothing of quality: the "held-out" maps are the training map again.
"""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import typer

import gan


def command(*arguments):
    subprocess.run([Path(sys.executable).with_name("multifield-gan"), *map(str, arguments)], check=True)


def main(folder: Path, steps: int = 100, recipe: str = "default"):
    with np.load(Path(os.environ["CLUSTER_INFER_TEST_DATA"]) / "cmd" / "tng_cv_map0.npz") as file:
        logs = np.moveaxis(file["log10_maps"], 0, -1)
    source, run = folder / "cmd", folder / recipe
    if not source.exists():
        copies = gan.augment_maps(jax.random.key(0), np.broadcast_to(10**logs, (150, *logs.shape)))
        table = np.tile(gan.FIDUCIAL, (10, 1))
        gan.write_batches(source, [copies], table, fields=("Mgas", "HI", "B"), size=256, suite="Copies")
    command("train", source, "--out", run, "--steps", steps, "--recipe", recipe)
    command("sample", run, "--out", run / "drawn", "--at", "Omega_m=0.3", "--at", "sigma_8=0.8")
    command("evaluate", run, source, "--out", run / "report")
    for name, values in {"real": logs[None], "drawn": np.log10(gan.load_maps(run / "drawn")[:])}.items():
        print(
            name,
            "log10 mean, std, min, max:",
            *(f(values, (0, 1, 2)).round(2) for f in (np.mean, np.std, np.min, np.max)),
        )


if __name__ == "__main__":
    typer.run(main)
