"""Checks that need a known truth, on the mock suite: true stacks of any size, and the true mean."""

import argparse
import warnings

import jax
import numpy as np
from harness import header, listed, verdict

import cluster_infer as ci

COUNTS = (1, 30, 10_000)
STATISTICS = {
    "geometric": lambda haloes: np.exp(np.log(haloes).mean(0)),
    "mean": lambda haloes: haloes.mean(0),
    "median": lambda haloes: np.median(haloes, axis=0),
}


def true_stacks(theta, log_mass, count):
    """Every member of every stack is drawn from the mock itself, with no systematic error."""
    stacks = {statistic: [] for statistic in STATISTICS}
    for row, point in enumerate(zip(theta, log_mass, strict=True)):
        haloes = ci.mock_haloes(*point, count, seed=count * len(theta) + row)
        for statistic, combine in STATISTICS.items():
            stacks[statistic].append({name: combine(table) for name, table in haloes.items()})
    return {
        statistic: jax.tree.map(lambda *rows: np.stack(rows), *rows) for statistic, rows in stacks.items()
    }


def pairing(suite, theta, log_mass):
    truth, errors = np.log10(np.hstack(list(ci.mock_mean(theta, log_mass).values()))), []
    for paired in (True, False):
        mean, error, _ = (
            np.hstack(list(x.values()))
            for x in ci.predict(ci.fit_emulator(suite, paired=paired), theta, log_mass)
        )
        errors.append(np.sqrt(np.mean((mean - truth) ** 2)))
        print(f"paired={paired}: rms error {errors[-1]:.4f} dex; stated {np.sqrt(np.mean(error**2)):.4f}")
    verdict("mock emulator error with and without pairing", listed(errors, 4), errors[0] < errors[1])


def calibration(suite, theta, log_mass):
    emulator, stacks = (
        ci.fit_emulator(suite),
        {count: true_stacks(theta, log_mass, count) for count in COUNTS},
    )
    width = np.ptp(ci.to_coordinate(suite.prior, [suite.prior.low, suite.prior.high]), axis=0)
    for statistic in STATISTICS:
        network = ci.train_network(jax.random.key(0), emulator, ci.Survey(statistic))
        posteriors = [ci.infer(network, stacks[count][statistic], log_mass, count) for count in COUNTS]
        stds = np.array([np.mean(posterior.std, axis=0) / width for posterior in posteriors])
        best = np.argsort(stds[-1])[:5]
        print(f"{statistic}: the best constrained are", *np.array(suite.prior.names)[best])
        for count, posterior, std in zip(COUNTS, posteriors, stds, strict=True):
            chi2 = ci.score(posterior, theta).chi2
            figure = f"{listed(chi2[best])}; all 28: {chi2.min():.2f} to {chi2.max():.2f}"
            figure += f"; std {listed(std[best], 3)}"
            verdict(f"mock chi2, N = {count} (0.6 to 1.5)", figure, (np.abs(chi2[best] - 1.05) <= 0.45).all())
        shrinks = (np.diff(stds, axis=0) < 0).all(0)
        verdict("their error bars shrink with N", f"{shrinks[best].sum()} of 5", shrinks[best].all())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="seed of the mock suite")
    header(__doc__)
    warnings.simplefilter("ignore", ci.UnlikeTrainingWarning)
    suite, rng = ci.mock_suite(seed=parser.parse_args().seed), np.random.default_rng(1000)
    theta, log_mass = ci.from_unit(suite.prior, rng.random((400, 28))), rng.uniform(13, 14.7, 400)
    pairing(suite, theta, log_mass)
    calibration(suite, theta, log_mass)
