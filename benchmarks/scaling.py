"""Time and peak memory of each public function and command, at one size and at ten times that. Mock data."""

import argparse
import multiprocessing
import os
import resource
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from fnmatch import fnmatch
from pathlib import Path

import jax
import numpy as np
import scaling_clusters
import scaling_maps
import scaling_users
from harness import header, peak_gigabytes, timed
from scaling_calls import Prepared, compilations

import cluster_infer as ci
import gan

# name: (size, what it counts, a function from the size to the call that is timed)
CASES = scaling_clusters.CASES | scaling_users.CASES | scaling_maps.CASES


def measure(name, size):
    """Cells of the table: seconds of the first and second call, and the process's peak with its inputs."""
    for category in (ci.UnlikeTrainingWarning, ci.ConvergenceWarning):
        warnings.simplefilter("ignore", category)
    call = CASES[name][2](size)
    jax.clear_caches()
    first, refused = timed(attempt, call)
    if refused:
        return [f"refused in {first:.2g}", "", ""]
    again, result = timed(call)
    first, again = (np.format_float_positional(x, 2, fractional=False, trim="-") for x in (first, again))
    if count := compilations(result):
        again += f", COMPILED {count}"
    peak = f"{max(peak_gigabytes(), peak_gigabytes(resource.RUSAGE_CHILDREN)):.1f}"
    if stats := jax.local_devices()[0].memory_stats():
        peak += f", device {stats['peak_bytes_in_use'] / 1e9:.1f}"
    return [first, again, peak]


def attempt(call):
    """Whether the call is refused for its size."""
    try:
        jax.block_until_ready(call())
    except ValueError as error:
        if "at most" not in str(error):
            raise
        return True
    return False


def in_folder(folder, name, size):
    os.chdir(folder)
    os.environ["CLUSTER_INFER_CACHE"] = folder
    return measure(name, size)


def alone(parent, name, size):
    """Measure in a process in which the packages are imported, and nothing is compiled."""
    context = multiprocessing.get_context("forkserver")
    public = (getattr(package, name) for package in (ci, gan) for name in package.__all__)
    context.set_forkserver_preload(sorted({x.__module__ for x in public if callable(x)}))
    while True:
        with tempfile.TemporaryDirectory(dir=parent) as folder, ProcessPoolExecutor(1, context) as pool:
            try:
                return pool.submit(in_folder, folder, name, size).result()
            except Prepared:
                continue
            except BrokenProcessPool:
                return ["killed", "", ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="the rows to run, such as 'plot*'")
    parser.add_argument(
        "--inputs", type=Path, help="a folder that keeps the rows' fitted inputs between runs"
    )
    options = parser.parse_args()
    if not (names := [name for name in CASES if any(fnmatch(name, x) for x in options.patterns)]):
        parser.error(f"no row matches; there are {list(CASES)}")
    header(__doc__)
    print("\n| | Size | First, s | Again, s | GB | 10x: first, s | Again, s | GB |\n" + "|---" * 8 + "|")
    with nullcontext(options.inputs.resolve()) if options.inputs else tempfile.TemporaryDirectory() as folder:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name in names:
            size, unit, _ = CASES[name]
            cells = [f"{size:,} {unit}" if size else "", *alone(folder, name, size)]
            cells += alone(folder, name, 10 * size) if size else [""] * 3
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
