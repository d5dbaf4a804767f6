"""Rows of ``scaling.py``: the ``gan`` package. Maps have three fields, and 64² pixels unless a row says."""

from functools import partial

import jax
import numpy as np
from scaling_calls import command, drawn, key, new_folder, shared

import gan
from gan import plots

FIELDS, EDGES = ("Mgas", "HI", "B"), np.linspace(-3, 3, 33)
SMALL, STEPS = 32, 3  # The pixels a side and the steps of every GAN here.


def values(count, size=64):
    """Mock maps, repeated to that number."""
    few = shared(f"maps {size}", lambda: gan.mock_maps(key(), 4 if size > 64 else 20, size)[:])
    return few[np.arange(count) % len(few)]


def parameters(count):
    return np.random.default_rng(count).uniform(0.8, 1.2, (count, 6)) * gan.FIDUCIAL


def maps(count, size=64):
    return gan.as_maps(values(count, size), FIELDS, parameters(count // 15).repeat(15, 0), suite="Mock")


def labels(count):
    """So many maps, for a call that reads none of their pixels."""
    pixels = np.broadcast_to(np.float32(1), (count, 64, 64, 3))
    return partial(gan.as_maps, pixels, FIELDS, parameters(count // 15).repeat(15, 0))


def files(count, size=64):
    gan.write_maps("maps", maps(count, size))
    return "maps"


def scaling():
    return shared("scaling", lambda: jax.device_get(gan.fit_scaling(maps(300))))


def scaled(count, size=64):
    return np.log10(values(count, size) + 1) / 4 - 1


def model():
    return shared("generator", lambda: jax.device_get(gan.train(key(), maps(300, SMALL), steps=STEPS)))


def model_file():
    gan.save("model.h5", model())
    return "model.h5"


def conditions(count):
    return np.tile(gan.FIDUCIAL[:2], (count, 1))


def regression(count):
    return partial(gan.train_regressor, key(), *gan.split_maps(maps(count, SMALL))[:2], epochs=1)


def regressor():
    return shared("regressor", lambda: jax.device_get(regression(300)()))


def comparing(count):
    """A tenth of the maps is held out, and stands for the generated ones too."""
    train, _, test = gan.split_maps(maps(count))
    return partial(gan.compare_maps, test, test, train, conditions=gan.PARAMETERS[:2])


def comparison():
    return shared("comparison", lambda: comparing(1500)())


def exhausted(function, *args):
    return lambda: sum(1 for _ in function(*args))


def batches(count):
    x, table = values(15), parameters(count // 15)
    return lambda: gan.write_batches(
        new_folder(), [x] * len(table), table, fields=FIELDS, size=64, suite="Mock"
    )


def into_new_folder(write, *args):
    return lambda: write(new_folder(), *args)


def run(words):
    return command(words, "multifield-gan")


FUNCTIONS = {
    "simulate_maps": (32, "pixels a side", lambda n: partial(gan.simulate_maps, key(), gan.FIDUCIAL, n)),
    "mock_maps": (10, "simulations", lambda n: partial(gan.mock_maps, key(), n)),
    "as_maps": (15_000, "maps", labels),
    "select_maps": (15_000, "maps", lambda n: partial(gan.select_maps, labels(n)(), np.arange(0, n, 2))),
    "split_maps": (15_000, "maps", lambda n: partial(gan.split_maps, labels(n)())),
    "parameter_values": (15_000, "maps", lambda n: partial(gan.parameter_values, labels(n)(), ["sigma_8"])),
    "write_batches": (600, "maps", batches),
    "write_maps": (600, "maps", lambda n: into_new_folder(gan.write_maps, maps(n))),
    "load_maps": (600, "maps", lambda n: partial(gan.load_maps, files(n))),
    "iterate_maps": (600, "maps", lambda n: exhausted(gan.iterate_maps, gan.load_maps(files(n)))),
    "prefetch_maps": (
        600,
        "maps",
        lambda n: exhausted(gan.prefetch_maps, gan.load_maps(files(n)), np.arange(n).reshape(-1, 8)),
    ),
    "fit_scaling": (600, "maps", lambda n: partial(gan.fit_scaling, maps(n))),
    "log_maps": (600, "maps", lambda n: partial(gan.log_maps, scaling(), values(n))),
    "scale_maps": (600, "maps", lambda n: partial(gan.scale_maps, scaling(), values(n))),
    "unscale_maps": (600, "maps", lambda n: partial(gan.unscale_maps, scaling(), scaled(n))),
    "transform_map": (
        64,
        "pixels a side",
        lambda n: partial(gan.transform_map, np.ones((n, n, 3)), 5, (1, 2)),
    ),
    "augment_maps": (600, "maps", lambda n: partial(gan.augment_maps, key(), values(n))),
    "overdensity": (600, "maps", lambda n: partial(gan.overdensity, values(n))),
    "spectrum_bins": (64, "pixels a side", lambda n: partial(gan.spectrum_bins, n)),
    "power_spectra": (600, "maps", lambda n: partial(gan.power_spectra, scaled(n))),
    "power_spectra, 256²": (30, "maps", lambda n: partial(gan.power_spectra, scaled(n, 256))),
    "pixel_pdf": (600, "maps", lambda n: partial(gan.pixel_pdf, scaled(n), EDGES)),
    "pdf_moments": (600, "maps", lambda n: partial(gan.pdf_moments, scaled(n), EDGES)),
    "minkowski_functionals": (600, "maps", lambda n: partial(gan.minkowski_functionals, scaled(n), EDGES)),
    "peak_counts": (600, "maps", lambda n: partial(gan.peak_counts, scaled(n), EDGES)),
    "randomise_phases": (30, "maps", lambda n: partial(gan.randomise_phases, key(), scaling(), values(n))),
    "shuffle_fields": (600, "maps", lambda n: partial(gan.shuffle_fields, key(), values(n))),
    "r_squared": (15_000, "rows", lambda n: partial(gan.r_squared, parameters(n), parameters(n))),
    "train_regressor": (300, "maps of 32²", regression),
    "predict_parameters": (
        150,
        "maps of 32²",
        lambda n: partial(gan.predict_parameters, regressor(), maps(n, SMALL)),
    ),
    "compare_maps": (600, "maps", comparing),
    "write_report": (None, "", lambda _: partial(gan.write_report, "out", comparison())),
    "plots.plot_maps": (1, "map", lambda n: drawn(plots.plot_maps, {"mock": maps(15)}, n)),
    "plots.plot_samples": (None, "", lambda _: drawn(plots.plot_samples, comparison())),
    "plots.plot_pdfs": (None, "", lambda _: drawn(plots.plot_pdfs, comparison())),
    "plots.plot_morphology": (None, "", lambda _: drawn(plots.plot_morphology, comparison())),
    "plots.plot_spectra": (None, "", lambda _: drawn(plots.plot_spectra, comparison())),
    "plots.plot_cosmologies": (None, "", lambda _: drawn(plots.plot_cosmologies, comparison())),
    "train": (600, "maps of 32²", lambda n: partial(gan.train, key(), maps(n, SMALL), steps=STEPS)),
    "save": (None, "", lambda _: partial(gan.save, "model.h5", model())),
    "load": (None, "", lambda _: partial(gan.load, model_file())),
    "sample": (150, "maps of 32²", lambda n: partial(gan.sample, key(), model(), conditions(n))),
    "iterate_samples": (
        150,
        "maps of 32²",
        lambda n: exhausted(gan.iterate_samples, key(), model(), conditions(n)),
    ),
    "write_samples": (
        150,
        "maps of 32²",
        lambda n: into_new_folder(partial(gan.write_samples, key()), model(), conditions(n // 15)),
    ),
    "evaluate": (600, "maps of 32²", lambda n: partial(gan.evaluate, key(), model(), maps(n, SMALL))),
}
COMMANDS = {
    "--help": (None, "", lambda _: run("--help")),
    "train": (600, "maps of 32²", lambda n: run(f"train {files(n, SMALL)} --out NEW --steps {STEPS}")),
    "sample": (
        150,
        "maps of 32²",
        lambda n: run(f"sample {model_file()} --out NEW --at Omega_m=0.3 --at sigma_8=0.8 --count {n}"),
    ),
    "evaluate": (600, "maps of 32²", lambda n: run(f"evaluate {model_file()} {files(n, SMALL)} --out out")),
}
CASES = {f"gan.{name}": row for name, row in FUNCTIONS.items()} | {
    f"multifield-gan {name}": row for name, row in COMMANDS.items()
}
