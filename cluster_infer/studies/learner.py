"""How one variant's network is trained: the steps that ablations and the search share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cluster_infer.common.moments import moment_loss
from cluster_infer.common.training import EpochInfo, TrainState, build_epoch
from cluster_infer.inference.mlp import PRIOR_STD, MomentMLP, Training, build_optimizer
from cluster_infer.studies.whitening import View

__all__ = ["Learner", "Rates", "rates_of"]


class Rates(NamedTuple):
    """The settings that can change without a new compilation; ``dropout`` is ``None`` if there is none."""

    learning_rate: Any
    weight_decay: Any
    dropout: Any


def rates_of(training: Training) -> Rates:
    """The rates of ``training``."""
    return Rates(training.learning_rate, training.weight_decay, training.dropout or None)


class Learner(NamedTuple):
    """The shapes of a training run, which are static, and its pure functions.

    The rows are the training set, then the validation set, then any others.
    """

    module: MomentMLP
    epochs: int
    train_rows: int
    validation_rows: int
    batch_size: int

    @property
    def train(self) -> slice:
        return slice(0, self.train_rows)

    @property
    def validation(self) -> slice:
        return slice(self.train_rows, self.train_rows + self.validation_rows)

    @property
    def steps(self) -> int:
        return -(-self.train_rows // self.batch_size)

    def optimizer(self, rates: Rates, size: Any) -> optax.GradientTransformation:
        """With fewer rows the schedule ends sooner, or they would be learnt by heart before it cooled."""
        pace = (self.train_rows / size) ** 0.5
        return build_optimizer(self.epochs * self.steps, rates.learning_rate, rates.weight_decay, pace)

    def moments(self, params: Any, view: View, **dropout: Any) -> tuple[jax.Array, jax.Array]:
        """The linear answer as the network corrects it, and its error, in the unit cube."""
        answer, bins = jnp.split(view.features, [self.module.parameters], axis=1)
        mean, std = self.module.apply(params, bins, answer, **dropout)
        linear = 0.5 + PRIOR_STD * answer
        return linear + view.spread[None, :] * (mean - 0.5), view.spread[None, :] * std  # type: ignore[operator]

    def epoch(
        self,
        key: jax.Array,
        state: TrainState,
        view: View,
        unit: jax.Array,
        size: jax.Array,
        shifts: jax.Array,
        rates: Rates,
    ) -> tuple[TrainState, EpochInfo]:
        """As many steps as pass once over the whole training set, on its first ``size`` rows."""

        def loss(params: Any, key: jax.Array, rows: jax.Array) -> jax.Array:
            batch = view._replace(features=view.features.at[rows].get(mode="promise_in_bounds"))
            dropout = {} if rates.dropout is None else {"dropout": rates.dropout, "rngs": {"dropout": key}}
            truth = unit.at[rows].get(mode="promise_in_bounds")
            return moment_loss(truth, *self.moments(params, batch, **dropout)).sum()

        def validate(params: Any, features: jax.Array) -> jax.Array:
            return moment_loss(
                unit[self.validation], *self.moments(params, view._replace(features=features))
            ).sum()

        # A shuffle without a sort: each place in a batch walks round its own rows from a random start.
        turns = (jnp.arange(self.steps)[:, None] + shifts[None, :]) % self.steps
        batches = (turns + self.steps * jnp.arange(self.batch_size)[None, :]) % size
        return build_epoch(loss, validate, self.optimizer(rates, size))(
            key, state, batches, view.features[self.validation]
        )
