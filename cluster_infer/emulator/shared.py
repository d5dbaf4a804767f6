"""The default emulator: the bins of an output share their length scales."""

import jax
import numpy as np

from cluster_infer.common.devices import float64_on_cpu, map_threads
from cluster_infer.emulator.components import Components, solve_components
from cluster_infer.emulator.kernel import ProfileKernel
from cluster_infer.emulator.model import Errors, Groups
from cluster_infer.emulator.robust import Standardised, standardise
from cluster_infer.emulator.scales import (
    Design,
    Scales,
    build_covariance,
    initial_scales,
    pad_rows,
    search_scales,
)

__all__ = ["fit_outputs", "pack_group"]

# Prior widths of the log length scales: those common to all outputs, and each output's around those.
_COMMON_WIDTH, _OWN_WIDTH = 1.0, 0.5


@jax.jit
def _matrices(scales: Scales, design: Design, std: jax.Array) -> tuple[ProfileKernel, jax.Array, jax.Array]:
    kernel, noise = build_covariance(scales, design, std)
    return kernel, kernel.matrix(design.inputs, design.inputs), noise.value


def pack_group(
    kernel: ProfileKernel, part: Components, line: np.ndarray, mass: np.ndarray, width: int
) -> tuple[Groups, Errors]:
    """One group's arrays for prediction, padded to ``width`` bins."""
    spare = width - len(part.ratio)
    weights, signal = part.weights @ part.mixing, part.ratio * part.variance
    line = line + kernel.trend * np.stack([weights.sum(0), mass @ weights])
    gain = signal * part.ratio / (1 + np.outer(part.eigenvalues, part.ratio))
    weights, line, gain = (np.pad(x, ((0, 0), (0, spare))) for x in (kernel.amplitude * weights, line, gain))
    return (
        Groups(kernel.amplitude, kernel.rate, kernel.bend, kernel.trend, weights, line),
        Errors(part.eigenvectors, gain, *(np.pad(x, (0, spare)) for x in (signal, part.excess, part.mixing))),
    )


def fit_outputs(
    design: Design, tables: list[np.ndarray], islands: np.ndarray, progress: bool
) -> list[tuple[Groups, Errors, Components]]:
    """Fit each ``(n, bins)`` table of logs, starting from length scales that suit them all."""
    n, width = len(islands), max(table.shape[1] for table in tables)
    inputs = design.inputs[:n]
    outputs = [standardise(inputs, table) for table in tables]
    common = search_scales(
        design,
        np.sqrt(np.mean([data.std**2 for data in outputs], axis=0)),
        np.hstack([data.clipped for data in outputs]),
        initial_scales(inputs.shape[1]),
        width=_COMMON_WIDTH,
        outputs=len(outputs),
    )

    def fit(data: Standardised) -> tuple[Groups, Errors, Components]:
        scales = search_scales(design, data.std, data.clipped, common, width=_OWN_WIDTH)
        std = pad_rows(data.std, len(design.inputs))
        with float64_on_cpu():
            kernel, matrix, noise = jax.device_get(_matrices(scales, design, std))
        part = solve_components(matrix[:n, :n], noise[:n, :n], data, islands, inputs.shape[1])
        part = part._replace(mixing=part.mixing * data.scale)
        return *pack_group(kernel, part, data.line, inputs[:, -1], width), part

    return map_threads(fit, outputs, "Fitting the emulator", progress=progress)
