"""Train the moment network on simulated stacks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from cluster_infer.common.devices import host_rng
from cluster_infer.common.moments import moment_loss
from cluster_infer.common.training import EpochInfo, TrainState, build_epoch, run_epochs
from cluster_infer.emulator.model import Emulator
from cluster_infer.inference.examples import (
    BANK,
    Banks,
    Stacks,
    draw_banks,
    observe,
    simulate_stacks,
    usual_masses,
)
from cluster_infer.inference.features import Scaling, context, fit_scaling, network_input
from cluster_infer.inference.mlp import (
    MomentMLP,
    Training,
    balanced_loss,
    build_optimizer,
    first_state,
    init_params,
)
from cluster_infer.inference.novelty import Novelty, fit_novelty
from cluster_infer.suites.grids import check_no_leak
from cluster_infer.suites.suite import Layout
from cluster_infer.survey.simulate import check_errors
from cluster_infer.survey.survey import Survey, observed_bins

__all__ = ["Network", "apply_network", "train_network"]

_MAX_VALUES = 2_000_000_000  # Simulations x bins; 8 GB, and as much again for the copy on the device.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """A trained moment network; a pytree. Use it through ``infer``.

    Attributes:
        params: The Flax weights with the best validation loss.
        scaling: Of the input, from the training stacks.
        novelty: What the training stacks looked like.
        mass_range: ``(2,)`` log10 masses of the suite's lightest and heaviest halo.
        history: ``(epochs, 2)`` training and validation loss.
        layout: That of the emulator's suite.
        survey: The observation that it was trained for.
        training: Its size and schedule.
    """

    params: Any
    scaling: Scaling
    novelty: Novelty
    mass_range: Any
    history: Any
    layout: Layout = field(metadata={"static": True})
    survey: Survey = field(metadata={"static": True})
    training: Training = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Network({self.survey.statistic} stacks, {self.layout.bins} bins; {self.layout.source})"


def _module(layout: Layout, training: Training) -> MomentMLP:
    return MomentMLP(len(layout.prior.names), training.layers, training.width)


def apply_network(
    network: Network, compressed: jax.Array, log_mass: jax.Array, n_halos: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The raw ``(rows, parameters)`` mean and standard deviation in the unit cube."""
    module = _module(network.layout, network.training)
    return module.apply(network.params, network_input(compressed), context(log_mass, n_halos))  # type: ignore[return-value]


_observe = jax.jit(observe, static_argnums=0)


@partial(jax.jit, static_argnums=0)
def _epoch(
    layout: Layout,
    survey: Survey,
    training: Training,
    scaling: Scaling,
    stacks: Stacks,
    banks: Banks,
    key: jax.Array,
    state: TrainState,
    picks: jax.Array,
    validation: tuple[Stacks, jax.Array],
) -> tuple[TrainState, EpochInfo]:
    """``picks`` is ``(steps, 4, batch)``: rows of the stacks and of the three banks."""
    module = _module(layout, training)

    def moments(params: Any, batch: Stacks, compressed: jax.Array, **dropout: Any) -> Any:
        return module.apply(
            params, network_input(compressed), context(batch.log_mass, batch.n_halos), **dropout
        )

    def loss(params: Any, key: jax.Array, rows: jax.Array) -> jax.Array:
        batch = Stacks(*(x.at[rows[0]].get(mode="clip") for x in stacks))
        draws = Banks(*(x.at[rows[i + 1]].get(mode="clip") for i, x in enumerate(banks)))
        dropout = {"dropout": training.dropout, "rngs": {"dropout": key}} if training.dropout else {}
        return balanced_loss(
            batch.unit, *moments(params, batch, observe(layout, survey, scaling, batch, draws), **dropout)
        )

    def validate(params: Any, held: tuple[Stacks, jax.Array]) -> jax.Array:
        return moment_loss(held[0].unit, *moments(params, *held)).sum()

    return build_epoch(loss, validate, _optimizer(training))(key, state, picks, validation)


def _optimizer(training: Training) -> Any:
    steps = training.epochs * (training.simulations // training.batch_size)
    return build_optimizer(steps, training.learning_rate, training.weight_decay)


def _picks(rng: np.random.Generator, training: Training) -> Iterator[np.ndarray]:
    steps, size = training.simulations // training.batch_size, training.batch_size
    for _ in range(training.epochs):
        picks = rng.integers(BANK, size=(steps, 4, size), dtype=np.int32)
        picks[:, 0] = rng.permutation(training.simulations)[: steps * size].reshape(steps, size)
        yield picks


def _check(emulator: Emulator, survey: Survey, training: Training) -> None:
    check_errors(emulator)
    layout = emulator.layout
    observed_bins(survey, layout)
    check_no_leak(layout)
    if training.simulations * layout.bins > _MAX_VALUES:
        raise ValueError(
            f"simulations x bins may be at most {_MAX_VALUES:.0e}, got {training.simulations} x {layout.bins}"
        )


def train_network(
    key: jax.Array,
    emulator: Emulator,
    survey: Survey,
    training: Training | None = None,
    *,
    progress: bool = False,
) -> Network:
    """Train one network for stacks of any mass and size, with any bins missing.

    It learns from what ``simulate`` returns, so its error bars include halo scatter, emulator error and the
    survey's errors. Separate simulated stacks choose the epoch that is kept.

    Args:
        key: A JAX random key.
        emulator: From ``fit_emulator``.
        survey: How the stacks to be analysed were formed and measured.
        training: The size of the network and of its training.
        progress: Whether to show bars.
    """
    training = training or Training()
    _check(emulator, survey, training)
    layout = emulator.layout
    rng = host_rng(key)
    key_stacks, key_steps = jax.random.split(key)
    everything = simulate_stacks(key_stacks, rng, emulator, survey, BANK + training.simulations, progress)
    held, stacks = Stacks(*(x[:BANK] for x in everything)), Stacks(*(x[BANK:] for x in everything))
    scaling = fit_scaling(stacks.logs[:BANK], stacks.log_mass[:BANK])

    draws, view = draw_banks(rng, layout), partial(_observe, layout, survey, scaling, held)
    plain = draws._replace(jitter=0 * draws.jitter)
    complete = view(plain._replace(observed=np.ones_like(draws.observed)))
    lightest, heaviest = usual_masses(emulator).astype("f4")
    usual = (held.log_mass >= lightest) & (held.log_mass <= heaviest)
    novelty = fit_novelty(layout, *(np.asarray(x)[usual] for x in (complete, view(plain), held.n_halos)))

    params = init_params(rng, _module(layout, training), 2 * layout.bins, 4)
    epoch = partial(
        _epoch, layout, survey, training, *jax.device_put((scaling, stacks, draw_banks(rng, layout)))
    )
    state, history = run_epochs(
        key_steps,
        epoch,
        first_state(params, _optimizer(training)),
        _picks(rng, training),
        (held, view(draws)),
        total=training.epochs,
        progress=progress,
    )
    mass_range = np.asarray(emulator.scatter.log_mass)[[0, -1]]
    return Network(
        jax.device_get(state.best_params), scaling, novelty, mass_range, history, layout, survey, training
    )
