"""What a fitted emulator expects of simulations that have not been run. Host-side, in float64."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cluster_infer.emulator.greedy import Basis, Process
from cluster_infer.emulator.kernel import ProfileKernel, noise_decay, paired_noise
from cluster_infer.emulator.model import Emulator
from cluster_infer.emulator.process import group_kernel

__all__ = ["LEVELS", "Noise", "fitted_noise", "look_ahead"]

LEVELS = 3  # Signal-to-noise ratios into which the components of an output are pooled.
_RIDGE = 0.1  # On the slopes of the log noise; it matters only where haloes are hardly more than inputs.


class Noise(NamedTuple):
    """The noise of new haloes. Its log is ``offset + inputs @ slope``; ``paired_noise`` has the decay."""

    offset: Any
    slope: Any
    decay: Any


def fitted_noise(inputs: np.ndarray, eigenvectors: np.ndarray) -> Noise:
    """Read a group's noise back from its eigenvectors Q, which satisfy Qᵀ N Q = I."""
    matrix = np.linalg.inv(eigenvectors @ eigenvectors.T)
    logs, centred = np.log(np.diag(matrix)) / 2, inputs - inputs.mean(0)
    slope = np.linalg.solve(centred.T @ centred + _RIDGE * np.eye(inputs.shape[1]), centred.T @ logs)
    return Noise(np.mean(logs - inputs @ slope), slope, np.full(len(slope), noise_decay(inputs, matrix)))


@jax.jit
def _covariances(kernel: ProfileKernel, noise: Noise, known: Any, targets: Any, pairs: Any) -> tuple:
    """The kernel from all points to the suite and targets; and each pair's own kernel and noise."""

    def own(pair: jax.Array) -> tuple[jax.Array, jax.Array]:
        std = jnp.exp(noise.offset + jnp.matmul(pair, noise.slope, precision="highest"))
        return kernel(pair, pair), paired_noise(pair, jnp.array([[0, 1]]), std, noise.decay).value

    columns = jnp.concatenate([known, targets])
    rows = jnp.concatenate([columns, pairs.reshape(-1, pairs.shape[-1])])
    return kernel.matrix(rows, columns), *jax.vmap(own)(pairs)


def _pool(ratio: np.ndarray, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Deal components, by ratio, into levels of about equal ``share``; each one's ratio and total share."""
    order = np.argsort(ratio)
    ratio, share = ratio[order], share[order]
    level = (LEVELS * (np.cumsum(share) - share / 2) / (share.sum() or 1)).astype(int).clip(0, LEVELS - 1)
    totals = np.bincount(level, share, LEVELS)
    return np.exp(np.bincount(level, share * np.log(ratio), LEVELS) / np.where(totals, totals, 1)), totals


def look_ahead(
    emulator: Emulator, group: int, targets: np.ndarray, pairs: np.ndarray
) -> tuple[Basis, Process, float]:
    """One group's processes, ready to choose among ``pairs``, and its part of the variance as it stands.

    The variance is the mean over the ``(targets, inputs)`` points and over all bins, each bin in units of
    its halo scatter. ``pairs`` is ``(candidates, 2, inputs)``. Call this in float64.
    """
    fitted, errors = jax.tree.map(lambda x: np.asarray(x, float)[group], (emulator.groups, emulator.errors))
    kernel = group_kernel(fitted)
    known, vectors = np.asarray(emulator.inputs, float), errors.eigenvectors
    matrix, own, noise = jax.device_get(
        _covariances(kernel, fitted_noise(known, vectors), known, targets, pairs)
    )
    n, last = len(known), len(known) + len(targets)
    rows = matrix[:, :n] @ vectors
    eigenvalues = np.maximum(np.einsum("ij,ij->j", rows[:n], vectors), 0)
    # A view would keep the whole matrix in memory.
    basis = Basis(kernel, matrix[last:, n:].copy(), rows[last:], rows[n:last])

    def gains(ratio: np.ndarray) -> np.ndarray:
        return 1 / (1 / ratio[:, None] + eigenvalues)

    def variances(ratio: np.ndarray) -> np.ndarray:
        explained = gains(ratio) @ np.mean(basis.targets**2, axis=0)
        return np.maximum(np.diag(matrix)[n:last].mean() - explained, 1e-12)

    bins = list(emulator.layout.slices.values())[group]
    scatter = np.sqrt(np.mean(np.asarray(emulator.scatter.std, float)[:, bins] ** 2, axis=0))
    live = errors.gain[0] > 0
    mixing = errors.mixing[live, : len(scatter)] / np.where(scatter > 0, scatter, np.inf)
    # The stored gain is signal / (1 / ratio + eigenvalue).
    ratio = 1 / np.maximum(errors.signal[live] / errors.gain[0, live] - eigenvalues[0], 1e-3)
    share = errors.signal[live] * variances(ratio) * np.sum(mixing**2, axis=1) / emulator.layout.bins
    ratio, share = _pool(ratio, share)

    def blocks(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("cin,cjn->cij", *(x.reshape(len(pairs), 2, -1) for x in (a, b)))

    def process(level: float, gain: np.ndarray, weight: float) -> Process:
        explained = basis.candidates * gain
        cross = basis.prior - explained @ basis.targets.T
        return Process(
            weight, gain, own - blocks(explained, basis.candidates) + noise / level, blocks(cross, cross)
        )

    processes = map(process, ratio, gains(ratio), share / variances(ratio) / len(targets))
    return basis, Process(*map(np.stack, zip(*processes, strict=True))), share.sum()
