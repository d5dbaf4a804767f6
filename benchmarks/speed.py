"""Speed of the main job on the real suite, against its peers. Run it on an idle machine."""

import resource
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
from harness import header, in_fresh_process, listed, peak_gigabytes, timed, verdict

import cluster_infer as ci

POINTS = 300_000
# CARPoolGP's seconds for one point and bin, and plain tinygp's for 148 fits, both recorded on a 2-core Xeon.
# The second, measured again here, carries the first over to this machine.
CARPOOLGP_RATE, CARPOOLGP_BASELINE = 3e-4, 4100
SAMPLED_BINS = list(range(7, 148, 15))  # Two of each type.


def points(suite, count):
    return ci.from_unit(suite.prior, np.random.default_rng(0).random((count, 28))).astype("f4")


def ours():
    """Seconds for the first call, which compiles, and for the next."""
    suite, fit, emulate = ci.load_suite("zoomgz"), ci.fit_emulator, ci.emulate
    warnings.simplefilter("ignore", ci.UnlikeTrainingWarning)
    theta, key = points(suite, POINTS), jax.random.key(0)
    (cold, emulator), (warm, _) = timed(fit, suite), timed(fit, suite)
    times = {"fit": [cold, warm], "emulate": [timed(emulate, emulator, theta, 14.0)[0] for _ in range(2)]}
    memory = peak_gigabytes()
    times["emulate, 1 point"] = [timed(emulate, emulator, theta[0], 14.0)[0] for _ in range(2)]
    for statistic in ("geometric", "mean", "median"):
        arguments = key, emulator, ci.Survey(statistic), theta[:10_000], 14.0
        label = f"simulate 10,000 {statistic} stacks; N = 1 cold, N = 1, N = 100,000"
        times[label] = [timed(ci.simulate, *arguments, count)[0] for count in (1, 1, 100_000)]
    runs = [timed(ci.train_network, key, emulator, ci.Survey("geometric")) for _ in range(2)]
    times["train_network"] = [seconds for seconds, _ in runs]
    for label, rows in (("1 stack", theta[0]), ("100,000 stacks", theta[:100_000])):
        profiles = emulate(emulator, rows, 14.0)
        times[f"infer, {label}"] = [timed(ci.infer, runs[0][1], profiles, 14.0, 10)[0] for _ in range(2)]
    return times, memory


def tinygp_peer():
    from emulator_peers import plain_tinygp

    return plain_tinygp(ci.load_suite("zoomgz"), SAMPLED_BINS[::4])


def gpytorch_peer():
    """Both libraries fit four folds, and are scored on the sampled bins of the fifth."""
    from emulator_peers import batched_gpytorch, tables

    suite, fit = ci.load_suite("zoomgz"), ci.fit_emulator
    seen, held = (ci.select(suite, (ci.island_folds(suite) == 0) == side) for side in (False, True))
    seconds, emulator = timed(fit, seen)
    own = np.hstack(list(ci.predict(emulator, held.theta, held.log_mass).mean.values()))[:, SAMPLED_BINS]
    per_bin, theirs = batched_gpytorch(seen, held, SAMPLED_BINS)
    return (
        seconds,
        per_bin,
        [float(np.nanmean(np.abs(x - tables(held)[1][:, SAMPLED_BINS]))) for x in (own, theirs)],
    )


def demo():
    command = str(Path(sys.executable).with_name("cluster-infer"))
    with tempfile.TemporaryDirectory() as out:
        help_, job = (
            timed(subprocess.run, [command, *words], capture_output=True, check=True)[0]
            for words in (["--help"], ["demo", "--suite", "zoomgz", "--out", out])
        )
    return help_, job, peak_gigabytes(resource.RUSAGE_CHILDREN)


if __name__ == "__main__":
    header(__doc__, "tinygp", "gpytorch", "torch")
    times, memory = in_fresh_process(ours)
    for label, seconds in times.items():
        print(f"{label}: {listed(seconds, 4)} s")
    per_bin, full, mean_only = in_fresh_process(tinygp_peer)
    ratio = 148 * per_bin / times["fit"][0]
    verdict("fit against plain tinygp (250x)", f"{148 * per_bin:.0f} s scaled, {ratio:.0f}x", ratio >= 250)
    own = times["emulate"][0] / (POINTS * 148)
    ratio = CARPOOLGP_RATE * (148 * per_bin / CARPOOLGP_BASELINE) / own
    verdict("emulate against CARPoolGP's recorded rate, scaled (5,000x)", f"{ratio:.0f}x", ratio >= 5000)
    for label, rate in (("with covariance", full), ("mean only", mean_only)):
        figure = f"{1e3 * rate:.4f} ms a point and bin, {rate / own:.0f}x"
        verdict(f"emulate against jitted tinygp, {label} (2x)", figure, rate >= 2 * own)
    verdict("peak memory of fit and emulate (1.5 GB)", f"{memory:.2f} GB", memory < 1.5)
    seconds, per_bin, errors = in_fresh_process(gpytorch_peer)
    figure = f"{seconds:.1f} s against {148 * per_bin:.0f} s scaled, {148 * per_bin / seconds:.0f}x"
    figure += f"; errors in dex {listed(errors, 4)}"
    verdict(
        "fit against GPyTorch (2x, no worse)", figure, 148 * per_bin >= 2 * seconds and errors[0] <= errors[1]
    )
    help_, job, memory = in_fresh_process(demo)
    verdict(
        "demo (120 s, 3 GB)", f"{job:.1f} s, {memory:.2f} GB; --help {help_:.2f} s", job < 120 and memory < 3
    )
