"""The mock: `realism` against one real CMD map, `speed` for 15,000 maps, `figure` for the documentation."""

import os
import time
from pathlib import Path

import jax
import numpy as np
import scipy.stats
import typer

import gan

app = typer.Typer(add_completion=False)
FIELDS = ("Mgas", "HI", "B")


def measure(x):
    logs = np.log10(x)
    pixels = logs.reshape(len(x), -1, 3)
    correlations = np.array([np.corrcoef(one.T)[np.triu_indices(3, 1)] for one in pixels])
    k, power = gan.power_spectra(np.stack([logs, gan.overdensity(x)]))
    scored = (k >= 1) & (k <= np.pi * x.shape[1] / 25)
    log, linear = np.einsum("sniik->snik", power)[..., scored]
    return pixels.std(1), correlations, scipy.stats.skew(pixels, 1), log, linear


@app.command()
def realism(simulations: int = 100):
    """Mean statistics of the fiducial mock against the real map, both at 64 x 64."""
    path = Path(os.environ["CLUSTER_INFER_TEST_DATA"]) / "cmd" / "tng_cv_map0.npz"
    real = gan.as_maps(10 ** np.moveaxis(np.load(path)["log10_maps"], 0, -1)[None], FIELDS)
    real = [values[0] for values in measure(gan.select_maps(real, size=64)[:])]
    mock = measure(gan.mock_maps(jax.random.key(0), simulations, params=gan.FIDUCIAL)[:])
    np.set_printoptions(precision=2, suppress=True)
    print("fields", FIELDS)
    print("std of log10: mock", mock[0].mean(0), "real", real[0])
    print("correlations (Mgas-HI, Mgas-B, HI-B): mock", mock[1].mean(0), "real", real[1])
    print("skewness: mock from", mock[2].min(0), "to", mock[2].max(0), "real", real[2])
    print("  share of mock maps with less", (mock[2] < real[2]).mean(0))
    for name, ours, theirs in zip(("log", "linear"), mock[3:], real[3:], strict=True):
        ratio = ours.mean(0) / theirs
        print(f"{name} spectra, mock / real: from", ratio.min(1), "to", ratio.max(1))


@app.command()
def speed():
    """Wall time with compilation."""
    for simulations, size in ((1000, 64), (10, 32), (10, 256)):
        start = time.perf_counter()
        maps = gan.mock_maps(jax.random.key(0), simulations, size)
        print(f"{maps}: {time.perf_counter() - start:.1f} s")


@app.command()
def figure(out: Path = Path("docs/figures/maps_mock.png")):
    """One fiducial map at each of three sizes."""
    sets = {
        f"{size}²": gan.mock_maps(jax.random.key(2), 1, size, params=gan.FIDUCIAL) for size in (256, 64, 32)
    }
    gan.plots.plot_maps(sets, count=1).savefig(out, dpi=110)


if __name__ == "__main__":
    app()
