"""From a table to a joint posterior, compilation included: the largest held-out stack of fold 0."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from astropy.table import Table
from harness import header, in_fresh_process, timed, verdict

import cluster_infer as ci


def case():
    """The training haloes, and a table with 5% errors with its stack's mass and size."""
    suite = ci.load_suite("zoomgz")
    held = ci.island_folds(suite) == 0
    stacks = ci.stack_islands(ci.select(suite, held), ci.Survey("geometric"))
    row = stacks.n_halos.argmax()
    rows = [
        (name, radius, value, 0.05 * value)
        for name, table in stacks.profiles.items()
        for radius, value in zip(suite.radii[name], table[row], strict=True)
    ]
    table = Table(rows=rows, names=("profile", "radius", "value", "error"))
    return ci.select(suite, ~held), table, stacks.log_mass[row], stacks.n_halos[row]


def sampling(plain):
    """Seconds, lowest effective sample size and highest R-hat, for two calls."""
    suite, table, log_mass, n_halos = case()
    stacks = ci.read_observations(table, ci.Survey("geometric"), log_mass, n_halos, unknown_width=True)
    model = ci.make_model(ci.fit_emulator(suite), stacks)
    if plain:
        from numpyro.infer import MCMC, NUTS

        from cluster_infer.inference.samples import diagnose

        start = time.perf_counter()
        mcmc = MCMC(
            NUTS(ci.numpyro_model),
            num_warmup=500,
            num_samples=500,
            num_chains=4,
            chain_method="sequential",
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0), model)
        r_hat, ess = diagnose(np.asarray(mcmc.get_samples(True)["latent"]))
        return [(time.perf_counter() - start, ess.min(), r_hat.max())]
    runs = [timed(ci.sample_posterior, jax.random.key(seed), model) for seed in range(2)]
    return [(seconds, x.ess.min(), x.r_hat.max()) for seconds, x in runs]


def command():
    _, table, log_mass, n_halos = case()
    with tempfile.TemporaryDirectory() as folder:
        table.write(path := Path(folder, "table.csv"))
        words = f"infer {path} --log-mass {log_mass} --n-halos {n_halos} --statistic geometric --out {folder}"
        words = [Path(sys.executable).with_name("cluster-infer"), *words.split()]
        empty_cache = os.environ | {"CLUSTER_INFER_CACHE": folder}
        return timed(subprocess.run, words, env=empty_cache, check=True, capture_output=True)[0]


if __name__ == "__main__":
    header(__doc__, "numpyro")
    seconds = command()
    verdict(
        "table to posterior and figures, nothing cached (120 s; aim 30)", f"{seconds:.1f} s", seconds <= 120
    )
    runs = in_fresh_process(sampling, False) + (
        in_fresh_process(sampling, True) if "--plain" in sys.argv else []
    )
    for label, (seconds, ess, r_hat) in zip(
        ("first call", "second call", "NumPyro's own driver"), runs, strict=False
    ):
        figure = f"{seconds:.1f} s, effective sample size {ess:.0f}, R-hat {r_hat:.3f}"
        verdict(f"NUTS, {label} (400 in 60 s; aim 15)", figure, seconds <= 60 and ess >= 400 and r_hat < 1.02)
