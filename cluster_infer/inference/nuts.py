"""NumPyro's NUTS in short blocks: one compilation serves warm-up, sampling and every model of that size."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import eigh

from cluster_infer.common.devices import host_rng, map_threads
from cluster_infer.common.progress import waiting
from cluster_infer.inference.likelihood import Density, log_density, to_theta
from cluster_infer.inference.model import Model
from cluster_infer.inference.priors import prior_std
from cluster_infer.inference.samples import MAX_R_HAT, Samples, diagnose

__all__ = ["ConvergenceWarning", "sample_posterior"]

_BLOCK = 50  # Draws.
_DEPTH, _ACCEPTANCE = 8, 0.8
_PATIENCE = 4  # Times the draws asked for.


class ConvergenceWarning(UserWarning):
    """The chains have not converged."""


class Block(NamedTuple):
    """``(draws, parameters)`` unit normals and gradients, ``(draws,)`` divergences, and the ``(1,)`` step."""

    normals: Any
    gradients: Any
    diverging: Any
    step: Any


@jax.jit
def _run_block(seed: Any, density: Density, start: Any, metric: Any, step: Any, adapt: Any) -> Block:
    from numpyro.infer.hmc import hmc

    def potential(normals: jax.Array) -> jax.Array:
        return jnp.sum(normals**2) / 2 - log_density(density, to_theta(density, normals[None]))[0]

    initialise, advance = hmc(potential, algo="NUTS")

    def draw(state: Any, _: None) -> tuple[Any, tuple[Any, ...]]:
        state = advance(state)
        return state, (state.z, state.z_grad, state.diverging)

    with jax.default_matmul_precision("highest"):
        state = initialise(
            start,
            _BLOCK,
            step_size=step,
            inverse_mass_matrix=metric,
            dense_mass=True,
            adapt_mass_matrix=False,
            target_accept_prob=_ACCEPTANCE,
            max_tree_depth=_DEPTH,
            rng_key=jax.random.wrap_key_data(seed, impl="threefry2x32"),
        )
        # A chain whose count has passed the warm-up no longer adapts.
        state, draws = jax.lax.scan(draw, state._replace(i=jnp.where(adapt, 0, _BLOCK)), length=_BLOCK)
    return Block._make((*draws, state.adapt_state.step_size[None]))


def _better_metric(metric: np.ndarray, blocks: Block) -> np.ndarray:
    """The geometric mean of the draws' covariance and the inverse of their gradients'.

    For a Gaussian both are the posterior's covariance, and their sampling errors cancel.
    """
    size = len(metric)
    normals, gradients = (x[:, _BLOCK // 5 :].reshape(-1, size).astype(float) for x in blocks[:2])
    share = size / (size + 4 * len(normals))
    spread = np.atleast_2d(np.cov(normals.T)) + share * metric
    curvature = np.atleast_2d(np.cov(gradients.T)) + share * np.linalg.inv(metric)
    levels, axes = eigh(curvature, np.linalg.inv(spread))
    return axes / np.sqrt(levels) @ axes.T


def sample_posterior(
    key: jax.Array,
    model: Model,
    *,
    chains: int = 4,
    draws: int = 500,
    warmup: int = 150,
    ess: float = 400,
    progress: bool = False,
) -> Samples:
    """Sample the joint posterior with NUTS. The chains run side by side on the CPU's cores.

    Args:
        key: A JAX random key.
        model: From ``make_model``.
        chains: How many.
        draws: Of each chain, rounded up to a multiple of 50.
        warmup: Likewise.
        ess: Sampling goes on, to four times ``draws``, until each parameter has this effective sample size
            and an R-hat under 1.02. With 0 it never does.
        progress: Whether to show a bar.

    Warns:
        ConvergenceWarning: If the result is not ``converged``.
    """
    if not isinstance(model, Model):
        raise TypeError(f"expected a model from make_model, got {type(model).__name__}")
    if min(chains, draws, warmup) < 1:
        raise ValueError(f"chains, draws and warmup must be 1 or more, got {chains}, {draws} and {warmup}")
    rng, density, (mean, metric) = host_rng(key), jax.device_put(model.density), model.guess
    dtype = density.target.dtype

    def run(starts: np.ndarray, metric: np.ndarray, step: float, adapt: bool, count: int = 1) -> Block:
        """So many blocks of every chain."""
        settings = metric.astype(dtype), np.asarray(step, dtype), adapt

        def chain(job: tuple[np.ndarray, np.ndarray]) -> Block:
            start, blocks = job[0].astype(dtype), []
            with jax.enable_x64(dtype == np.float64):  # The setting is per thread.
                for seed in job[1]:
                    blocks.append(jax.device_get(_run_block(seed, density, start, *settings)))
                    start = blocks[-1].normals[-1]
            return jax.tree.map(lambda *x: np.concatenate(x), *blocks)

        jobs = list(zip(starts, rng.integers(2**32, size=(chains, count, 2), dtype="u4"), strict=True))
        return jax.tree.map(lambda *x: np.stack(x), *map_threads(chain, jobs, "", progress=False))

    with waiting("Sampling", show=progress):
        starts = (
            np.clip(mean, -2, 2) + rng.standard_normal((chains, len(mean))) @ np.linalg.cholesky(metric).T
        )
        step = 0.3
        for left in reversed(range(-(-warmup // _BLOCK))):
            blocks = run(starts, metric, step, adapt=True)
            starts, step = blocks.normals[:, -1], np.median(blocks.step)
            metric = _better_metric(metric, blocks) if left else metric
        kept = []
        for _ in range(_PATIENCE):
            kept.append(run(starts, metric, step, adapt=False, count=-(-draws // _BLOCK)))
            normals, starts = np.hstack([x.normals for x in kept]).astype(float), kept[-1].normals[:, -1]
            theta = to_theta(model.density, normals.reshape(-1, len(mean))).reshape(normals.shape)
            r_hat, sizes = diagnose(theta[..., model.free])
            if not ess or (r_hat.max() < MAX_R_HAT and sizes.min() >= ess):
                break
    prior = model.layout.prior
    samples = Samples(
        theta=np.clip(theta, prior.low, prior.high),
        free=model.free,
        prior_std=prior_std(prior, model.density.priors)[model.free],
        r_hat=r_hat,
        ess=sizes,
        diverging=np.hstack([x.diverging for x in kept]),
        fit=model.fit,
        notes=model.notes,
        layout=model.layout,
    )
    if not samples.converged:
        warnings.warn(f"{samples.health} Raise warmup and draws.", ConvergenceWarning, stacklevel=2)
    return samples
