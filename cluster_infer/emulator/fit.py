"""Fit the emulator to a suite."""

import jax
import numpy as np

from cluster_infer.common.devices import float64_on_cpu
from cluster_infer.common.progress import track
from cluster_infer.emulator.components import Components, solve_components
from cluster_infer.emulator.kernel import ProfileKernel, emulator_inputs, find_pairs
from cluster_infer.emulator.model import Emulator, Errors, Groups
from cluster_infer.emulator.robust import Standardised, standardise
from cluster_infer.emulator.scales import Design, Scales, build_covariance, initial_scales, search_scales
from cluster_infer.emulator.scatter import collect_scatter
from cluster_infer.suites.suite import Suite, log_profiles

__all__ = ["MAX_BINS", "MAX_HALOES", "fit_emulator"]

# An exact process costs n³ in time, and n² in memory for each output.
MAX_HALOES, MAX_BINS, MAX_ENTRIES = 5000, 2000, 500_000_000
_MIN_VALUES, _MIN_ISLANDS = 10, 4
# Prior widths of the log length scales: those common to all outputs, and each output's around those.
_COMMON_WIDTH, _OWN_WIDTH = 1.0, 0.5
_FLOAT32_DEX = 30


def _check(suite: Suite) -> None:
    layout = suite.layout
    if len(suite) > MAX_HALOES or layout.bins > MAX_BINS or len(suite) ** 2 * len(layout.names) > MAX_ENTRIES:
        raise ValueError(
            f"the emulator takes at most {MAX_HALOES} haloes, {MAX_BINS} bins and {MAX_ENTRIES:.0e} for "
            f"haloes² x outputs; got {len(suite)} haloes, {layout.bins} bins and {len(layout.names)} outputs"
        )
    for name in layout.names:
        counts = np.isfinite(suite.profiles[name]).sum(0)
        if counts.min() < _MIN_VALUES:
            raise ValueError(
                f"bin {counts.argmin()} of {name} has {counts.min()} values; a fit needs {_MIN_VALUES}"
            )
    if (islands := len(np.unique(suite.islands))) < _MIN_ISLANDS:
        raise ValueError(
            f"shared seeds and parameters link the haloes into {islands} island(s); "
            f"measuring the scatter needs {_MIN_ISLANDS}"
        )


@jax.jit
def _matrices(scales: Scales, design: Design, std: jax.Array) -> tuple[ProfileKernel, jax.Array, jax.Array]:
    kernel, noise = build_covariance(scales, design, std)
    matrix = kernel.matrix(design.inputs, design.inputs)
    return kernel, matrix, noise.value


def _pack(
    kernel: ProfileKernel, part: Components, line: np.ndarray, mass: np.ndarray, width: int
) -> tuple[Groups, Errors]:
    """One group's arrays for prediction, padded to ``width`` bins."""
    spare = width - len(part.ratio)
    weights, signal = part.weights @ part.mixing, part.ratio * part.variance
    line = line + kernel.trend * np.stack([weights.sum(0), mass @ weights])
    gain = signal * part.ratio / (1 + np.outer(part.eigenvalues, part.ratio))
    weights, line, gain = (np.pad(x, ((0, 0), (0, spare))) for x in (weights, line, gain))
    return (
        Groups(kernel.amplitude, kernel.rate, kernel.bend, kernel.trend, weights, line),
        Errors(part.eigenvectors, gain, *(np.pad(x, (0, spare)) for x in (signal, part.excess, part.mixing))),
    )


def _solve(
    scales: Scales, design: Design, data: Standardised, islands: np.ndarray
) -> tuple[ProfileKernel, Components]:
    with float64_on_cpu():
        kernel, matrix, noise = jax.device_get(_matrices(scales, design, data.std))
    part = solve_components(matrix, noise, data, islands, design.inputs.shape[1])
    return kernel, part._replace(mixing=part.mixing * data.scale)


def fit_emulator(suite: Suite, *, paired: bool = True, progress: bool = False) -> Emulator:
    """Fit Gaussian processes over the parameters and mass to every bin of a suite.

    The bins of an output share their length scales. The result is deterministic. ``docs/methods.md`` has
    the method.

    Args:
        suite: At most 5,000 haloes and 2,000 bins. Missing values are allowed.
        paired: Whether haloes with one seed share their noise. Turn it off to see what pairing gains.
        progress: Whether to show a bar.
    """
    _check(suite)
    layout, tables = suite.layout, log_profiles(suite)
    inputs = emulator_inputs(suite.prior, suite.theta, suite.log_mass)
    design = Design(inputs, find_pairs(suite.seeds if paired else np.arange(len(suite))))
    outputs = [standardise(inputs, tables[:, bins]) for bins in layout.slices.values()]

    common, parts, packed = None, [], []
    width = max(map(len, layout.radii))
    for data in track(outputs, "Fitting the emulator", show=progress):
        common = common or search_scales(
            design,
            np.sqrt(np.mean([other.std**2 for other in outputs], axis=0)),
            np.concatenate([other.clipped for other in outputs], axis=1),
            initial_scales(inputs.shape[1]),
            width=_COMMON_WIDTH,
            outputs=len(outputs),
        )
        scales = search_scales(design, data.std, data.clipped, common, width=_OWN_WIDTH)
        kernel, part = _solve(scales, design, data, suite.islands)
        parts.append(part)
        packed.append(_pack(kernel, part, data.line, inputs[:, -1], width))

    groups, errors = jax.tree.map(lambda *leaves: np.stack(leaves), *packed)
    dtype = jax.dtypes.canonicalize_dtype(float)
    inputs, groups, errors, scatter = jax.tree.map(
        lambda x: x.astype(dtype), (inputs, groups, errors, collect_scatter(suite.log_mass, parts))
    )
    slots = np.concatenate([i * width + np.arange(len(radii)) for i, radii in enumerate(layout.radii)])
    logged = np.repeat([name not in layout.signed for name in layout.names], list(map(len, layout.radii)))
    extreme = bool((np.abs(np.nanmedian(tables, axis=0))[logged] > _FLOAT32_DEX).any())
    return Emulator(inputs, slots.astype(np.int32), groups, errors, scatter, layout, extreme)
