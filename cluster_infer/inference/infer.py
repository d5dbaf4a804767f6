"""From observed profiles to a posterior."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cluster_infer.common.devices import is_traced, map_chunks
from cluster_infer.inference.features import compress
from cluster_infer.inference.mlp import PRIOR_STD, inside_box
from cluster_infer.inference.network import Network, apply_network
from cluster_infer.inference.novelty import is_novel
from cluster_infer.inference.posterior import Posterior
from cluster_infer.parameters import coordinate_bounds
from cluster_infer.suites.suite import MASS_RANGE, check_mass
from cluster_infer.survey.simulate import check_count
from cluster_infer.survey.survey import observed_bins, per_bin

__all__ = ["UnlikeTrainingWarning", "infer"]

_CHUNK = 2048
# A network learns the scatter of the few hundred haloes it was shown, and is a little too sure about new
# ones. For one halo, this share of its claimed log contraction is given back; less as scatter matters less.
_CAUTION = 0.17


class UnlikeTrainingWarning(UserWarning):
    """An observation is unlike the stacks that the network was trained on."""


def _logs(name: str, values: Any, observed: np.ndarray, noisy: np.ndarray) -> Any:
    """log10 of one profile type: NaN if missing, and minus infinity if negative."""
    xp: Any = jnp if is_traced(values) else np
    values = jnp.asarray(values) if xp is jnp else np.ma.filled(np.ma.asarray(values, float), np.nan)
    if values.shape[-1:] != observed.shape:
        raise ValueError(
            f"{name} must have shape (..., {len(observed)}), got {values.shape}; use NaN for missing bins"
        )
    if xp is np and (bad := observed & (np.isinf(values) | ((values < 0) & ~noisy))).any():
        index = np.argwhere(bad)[0]
        raise ValueError(
            f"{name} is {values[tuple(index)]:g} in bin {index[-1]} (at index {index.tolist()}). Give finite "
            "linear values, not logarithms; only a Survey with noise allows negative ones"
        )
    positive = xp.log10(xp.where(values > 0, values, 1))
    return xp.where(values > 0, positive, xp.where(values < 0, -np.inf, np.nan))


def _table(network: Network, profiles: Mapping[str, Any], *per_row: Any) -> tuple[Any, ...]:
    """The ``(..., bins)`` logs of all types, and the arrays of one value per row, broadcast together."""
    layout, survey = network.layout, network.survey
    if not isinstance(profiles, Mapping):
        raise TypeError(f"profiles must be {{name: (..., bins)}}, got {type(profiles).__name__}")
    if unknown := set(profiles) - set(layout.names):
        raise ValueError(f"unknown profiles {sorted(unknown)}; the network knows {layout.names}")
    observed = observed_bins(survey, layout)
    noisy = (per_bin(survey, "noise", layout) + per_bin(survey, "absolute_noise", layout)) > 0
    used = {name: bins for name, bins in layout.slices.items() if observed[bins].any()}
    if not set(profiles) & set(used):
        raise ValueError(f"give at least one of the survey's profiles, {list(used)}")
    logs = {
        name: _logs(name, profiles[name], observed[bins], noisy[bins])
        for name, bins in used.items()
        if name in profiles
    }
    shapes = [x.shape[:-1] for x in logs.values()] + [np.shape(x) for x in per_row]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"the rows of the profiles, log_mass and n_halos do not broadcast: {shapes}"
        ) from None
    xp: Any = jnp if is_traced((logs, per_row)) else np
    parts = [
        xp.broadcast_to(logs.get(name, np.nan), (*shape, len(radii)))
        for name, radii in zip(layout.names, layout.radii, strict=True)
    ]
    return xp.concatenate(parts, axis=-1), *(xp.broadcast_to(xp.asarray(x, float), shape) for x in per_row)


@jax.jit
def _infer(network: Network, logs: jax.Array, log_mass: jax.Array, n_halos: jax.Array) -> Posterior:
    observed = observed_bins(network.survey, network.layout)[None]
    low, high = (edge[None] for edge in coordinate_bounds(network.layout.prior))

    def rows(logs: jax.Array, log_mass: jax.Array, n_halos: jax.Array) -> Posterior:
        compressed = compress(network.scaling, jnp.where(observed, logs, jnp.nan), log_mass)
        mean, std = apply_network(network, compressed, log_mass, n_halos)
        mean, std = inside_box(mean, std * (PRIOR_STD / std) ** (_CAUTION * n_halos[:, None] ** -0.25))

        empty = jnp.isnan(compressed).all(1)
        valid = (log_mass >= MASS_RANGE[0]) & (log_mass <= MASS_RANGE[1]) & (n_halos >= 1)
        mean, std = (
            jnp.where(valid[:, None], jnp.where(empty[:, None], prior, x), jnp.nan)
            for x, prior in ((mean, 0.5), (std, PRIOR_STD))
        )
        beyond = (log_mass < network.mass_range[0]) | (log_mass > network.mass_range[1])
        flagged = is_novel(network.layout, network.novelty, compressed, n_halos) | beyond | empty | ~valid
        return Posterior(low + (high - low) * mean, (high - low) * std, flagged, network.layout)

    shape = log_mass.shape
    flat = logs.reshape(math.prod(shape), logs.shape[-1]), log_mass.ravel(), n_halos.ravel()
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), map_chunks(rows, *flat, size=_CHUNK))


def infer(network: Network, profiles: Mapping[str, Any], log_mass: Any, n_halos: Any) -> Posterior:
    """The marginal posterior of each parameter, given a stack. Works under ``jit``, ``vmap`` and ``grad``.

    Args:
        network: From ``train_network``, for a survey that matches how the stack was formed.
        profiles: ``{name: (..., bins)}`` linear values on the suite's radii. NaN, masked and zero values,
            and types left out, are missing. Bins outside the network's survey are not used.
        log_mass: The mean of the members' log10 masses; broadcast with the rows of the profiles.
        n_halos: The number of members; broadcast likewise.

    Warns:
        UnlikeTrainingWarning: If a concrete observation is ``flagged``.
    """
    if not isinstance(network, Network):
        raise TypeError(f"expected a network from train_network, got {type(network).__name__}")
    if not is_traced(log_mass):
        check_mass(log_mass)
    check_count(n_halos)
    posterior = _infer(network, *_table(network, profiles, log_mass, n_halos))
    if not is_traced(posterior) and (flagged := np.asarray(posterior.flagged)).any():
        warnings.warn(
            f"{flagged.sum()} of {flagged.size} observations are unlike the training data, so their "
            "posteriors are not to be trusted (see posterior.flagged). Check the units and the statistic, "
            "that some bins are present, and that log_mass is within the suite's "
            f"{network.mass_range[0]:.1f} to {network.mass_range[1]:.1f}",
            UnlikeTrainingWarning,
            stacklevel=2,
        )
    return posterior
