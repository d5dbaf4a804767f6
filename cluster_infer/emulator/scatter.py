"""Halo scatter: the residuals of the training haloes nearest in mass."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.ndimage import uniform_filter1d

from cluster_infer.emulator.components import Components
from cluster_infer.emulator.model import Scatter
from cluster_infer.emulator.robust import robust_scale

__all__ = ["collect_scatter", "draw_residuals", "mass_rank", "pool_size"]


def pool_size(haloes: int) -> int:
    """How many neighbours in mass stand for the scatter at one mass: an odd number, about 30% of all."""
    return (min(haloes, max(64, round(0.3 * haloes))) - 1) | 1


def _coupling(parts: list[Components]) -> np.ndarray:
    """A square root of the residuals' correlation, made the identity within each group."""
    blocks = []
    for part in parts:
        tame = np.clip(part.residuals / (robust_scale(part.residuals) + 1e-30), -3, 3)
        # The rows of the identity keep the block at full rank when bins repeat or outnumber the haloes.
        padding = [1e-3 * np.eye(len(other.ratio), len(part.ratio)) * (other is part) for other in parts]
        left, _, right = np.linalg.svd(np.concatenate([tame, *padding]), full_matrices=False)
        blocks.append(left @ right)
    return np.linalg.qr(np.concatenate(blocks, axis=1)).R


def collect_scatter(log_mass: np.ndarray, parts: list[Components]) -> Scatter:
    """Gather the leave-island-out residuals of all groups, whose ``mixing`` is in dex."""
    order = np.argsort(log_mass, kind="stable")
    shrunk = [(part.residuals * np.sqrt(1 - part.error_share)) @ part.mixing for part in parts]
    residuals = np.concatenate(shrunk, axis=1)[order]
    mean, square = (uniform_filter1d(x, pool_size(len(order)), axis=0) for x in (residuals, residuals**2))
    return Scatter(log_mass[order], residuals, np.sqrt(np.maximum(square - mean**2, 0)), _coupling(parts))


def mass_rank(scatter: Scatter, log_mass: Any) -> jax.Array:
    """The row of the training halo next in mass."""
    return jnp.minimum(jnp.searchsorted(scatter.log_mass, log_mass), len(scatter.log_mass) - 1)


def draw_residuals(uniforms: jax.Array, scatter: Scatter, rank: jax.Array) -> jax.Array:
    """``(..., bins)``: the residuals that ``uniforms`` pick from the pool around each ``rank``.

    The pool is mirrored at the lightest and the heaviest halo.
    """
    haloes = len(scatter.log_mass)
    size = pool_size(haloes)
    rows = rank - size // 2 + (size * uniforms).astype(rank.dtype)
    rows = jnp.where(rows < 0, -1 - rows, jnp.where(rows >= haloes, 2 * haloes - 1 - rows, rows))
    return scatter.residuals.at[rows].get(mode="clip")
