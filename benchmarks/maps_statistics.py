"""Spectra against Pylians in one run, and the times of the other statistics. Needs `pip install Pylians`."""

import contextlib
import io
import itertools
import os
import time
from pathlib import Path

import jax
import numpy as np
import Pk_library

import gan


def seconds(function, *arguments, repeats=5):
    """The first call, which compiles, and the best of the rest."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return times[0], min(times[1:])


def pylians(planes, threads):
    """Each call gives one cross-correlation, and both auto spectra."""
    with contextlib.redirect_stdout(io.StringIO()):
        for one in planes:
            for first, second in itertools.combinations(one, 2):
                Pk_library.XPk_plane(first, second, 25.0, "None", "None", threads)


def accuracy(folder):
    logs = np.load(folder / "cmd" / "tng_cv_map0.npz")["log10_maps"]
    reference = np.loadtxt(folder / "reference" / "tng_cv_map0_spectra.csv", delimiter=",", skiprows=1).T[2:]
    power = gan.power_spectra(gan.overdensity(10 ** np.moveaxis(logs, 0, -1)))[1]
    first, second = np.array([0, 1, 2, 0, 0, 1]), np.array([0, 1, 2, 1, 2, 2])
    error = np.abs(power[first, second] - reference) / np.sqrt(reference[first] * reference[second])
    print(f"real map against Pylians' spectra: worst error {error.max():.1e} of the auto power")


def main():
    rng = np.random.default_rng(0)
    jax.block_until_ready(jax.jit(lambda x: x + 1)(0.0))
    for count, size in ((512, 256), (1, 256), (512, 64)):
        x = rng.standard_normal((count, size, size, 3), np.float32)
        planes = np.ascontiguousarray(np.moveaxis(x, -1, 1))
        peer = min(min(seconds(pylians, planes, threads, repeats=1)) for threads in (1, 2))
        first, copied = seconds(gan.power_spectra, x)
        best = seconds(gan.power_spectra, jax.device_put(x))[1]
        print(
            f"spectra of {count} x {size}²: Pylians {1e3 * peer / count:.2f} ms a map, "
            f"here {1e3 * best / count:.3f} ms ({peer / best:.0f}x); "
            f"from a NumPy array {1e3 * copied / count:.3f} ms ({peer / copied:.0f}x); "
            f"first call {first:.2f} s ({peer / first:.1f}x)"
        )
    x, levels = rng.standard_normal((128, 256, 256, 3), np.float32), np.linspace(-4, 4, 41)
    first, best = seconds(
        jax.jit(lambda x: jax.lax.map(jax.numpy.fft.rfft2, x)), jax.numpy.moveaxis(x, -1, 1)
    )
    print(f"the three FFTs alone, 128 x 256²: {1e3 * best / len(x):.2f} ms a map")
    for statistic in (gan.pixel_pdf, gan.minkowski_functionals, gan.peak_counts):
        first, best = seconds(statistic, x, levels)
        print(
            f"{statistic.__name__}, 128 x 256²: {1e3 * best / len(x):.2f} ms a map; first call {first:.2f} s"
        )
    if folder := os.environ.get("CLUSTER_INFER_TEST_DATA"):
        accuracy(Path(folder))


if __name__ == "__main__":
    main()
