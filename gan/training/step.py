"""One step of the game, as a pure function: the discriminator moves, then the generator."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

from cluster_infer.common.devices import host_rng
from gan.hosts import split_batch
from gan.maps.scaling import Scaling, scale_maps
from gan.maps.symmetries import augment_maps
from gan.model import NETWORKS, Conditions, standardise
from gan.networks.layers import average_blocks
from gan.networks.parts import Judgement, Network, draw_weights
from gan.training.guidance import Errors, ease_in, guess_errors, guidance_loss, no_errors, track_errors
from gan.training.guides import Guides, compare_spectra
from gan.training.soap import soap

__all__ = ["Context", "Game", "State", "finished_variables", "init_state", "train_step"]

Weights = dict[str, Any]
# The share of each step's weights in the averaged generator.
_AVERAGING, _PAPER_AVERAGING = 0.005, 0.001
_SMALL_HEAD, _WHOLE_HEAD = 0.3, 0.1
# The weight of the discriminator's own error in guessing the conditions of real maps.
_READING = 3.0
_FROZEN_PIXELS = 2**21


@dataclasses.dataclass(frozen=True)
class Game:
    """The settings that a step is compiled for. ``mixed`` runs the convolutions in bfloat16."""

    recipe: str
    size: int
    width: int
    batch_size: int
    mixed: bool = False

    @property
    def paper(self) -> bool:
        return self.recipe == "paper"

    @property
    def networks(self) -> list[Network]:
        dtype = jnp.bfloat16 if self.mixed else jnp.float32
        return [network(self.size, self.width, dtype) for network in NETWORKS[self.recipe]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """What was measured on the training split. The paper's recipe has no guides."""

    scaling: Scaling
    conditions: Conditions
    guides: Guides | None


class Player(NamedTuple):
    """``vectors`` estimate the top singular vector of each spectrally normalised kernel."""

    weights: Weights
    optimiser: optax.OptState
    vectors: Weights


class State(NamedTuple):
    """``average`` follows the generator's weights, and ``errors`` how its maps differ from real ones."""

    step: Any
    generator: Player
    discriminator: Player
    average: Weights
    errors: Errors


def _optimisers(game: Game, rate: Any) -> tuple[optax.GradientTransformation, optax.GradientTransformation]:
    if game.paper:
        return optax.adam(rate, 0.5), optax.adam(rate, 0.5)

    def as_matrix(weight: jax.Array) -> MuonDimensionNumbers | None:
        last = weight.ndim - 1
        wide = last and min(weight.shape[-1], weight.size // weight.shape[-1]) >= 12
        return MuonDimensionNumbers(tuple(range(last)), last) if wide else None

    return soap(rate, 0.6, 0.05), optax.contrib.muon(
        2 * rate,
        beta=0.5,
        weight_decay=0.05,
        consistent_rms=0.2,
        adam_learning_rate=0.4 * rate,
        adam_b1=0.5,
        adam_b2=0.99,
        muon_weight_dimension_numbers=lambda weights: jax.tree.map(as_matrix, weights),
    )


def _normalise(weights: Weights, vectors: Weights, rounds: int = 1) -> tuple[dict[str, Weights], Weights]:
    """Variables with each kernel of ``vectors`` over its spectral norm, and the vectors iterated further."""
    weights, vectors = dict(weights), dict(vectors)
    for name, right in vectors.items():
        matrix = weights[name].reshape(-1, len(right))

        def iterate(_: Any, right: jax.Array, fixed: jax.Array = jax.lax.stop_gradient(matrix)) -> jax.Array:  # noqa: B008
            right = (fixed @ right) @ fixed
            return right / jnp.linalg.norm(right)

        vectors[name] = jax.lax.fori_loop(0, rounds, iterate, right, unroll=rounds == 1)
        weights[name] = weights[name] / jnp.linalg.norm(matrix @ vectors[name])
    return {"params": weights}, vectors


def _move(
    player: Player, gradient: Weights, vectors: Weights, optimiser: optax.GradientTransformation
) -> Player:
    updates, state = optimiser.update(gradient, player.optimiser, player.weights)
    return Player(optax.apply_updates(player.weights, updates), state, vectors)  # type: ignore[arg-type]


def _hinge(judgement: Judgement, sign: float) -> jax.Array:
    losses = [jax.nn.relu(1 - sign * logits).mean() for logits in judgement.logits]
    if len(losses) == 1:
        return losses[0]
    *patches, small, whole = losses
    return sum(patches) / len(patches) + _SMALL_HEAD * small + _WHOLE_HEAD * whole


def _init_optimiser(game: Game, role: int, weights: Weights) -> optax.OptState:
    return _optimisers(game, 0.0)[role].init(weights)


def init_state(key: jax.Array, context: Context, game: Game) -> State:
    """The state before the first step, as NumPy arrays."""
    rng, (generator, discriminator), dex = host_rng(key), game.networks, context.scaling.std
    conditions = np.zeros((1, len(context.conditions.names)), np.float32)
    maps = np.zeros((1, game.size, game.size, len(dex)), np.float32)
    judged = maps, maps[:, ::2, ::2], conditions, context.guides and context.guides.centre[None]
    weights = (
        draw_weights(rng, generator, key[None], conditions, dex),
        draw_weights(rng, discriminator, *judged),
    )
    players = [
        Player(
            own,
            jax.device_get(jax.jit(_init_optimiser, static_argnums=(0, 1))(game, role, own)),
            {name: np.ones(w.shape[-1], np.float32) for name, w in own.items() if game.paper and w.ndim == 4},
        )
        for role, own in enumerate(weights)
    ]
    errors = {}
    if context.guides is not None:
        features = jax.eval_shape(discriminator.apply, {"params": weights[1]}, *judged).features.shape[1]
        errors = no_errors(context.guides, features)
    return State(np.zeros((), np.int32), players[0], players[1], weights[0], errors)


@functools.partial(jax.jit, static_argnames="game", donate_argnames="state")
def train_step(
    key: jax.Array, state: State, batch: tuple[jax.Array, jax.Array], context: Context, rate: Any, game: Game
) -> tuple[State, dict[str, jax.Array]]:
    """Update both networks at the learning rate ``rate``, and report their losses.

    Args:
        key: The same for every step of a run.
        batch: Linear maps and the physical values of their conditions; rows past the batch size are padding.
    """
    (generator, discriminator), optimisers = game.networks, _optimisers(game, rate)
    key_augment, key_noise = jax.random.split(jax.random.fold_in(key, state.step))
    maps, params, keys = split_batch((*batch, jax.random.split(key_noise, game.batch_size)), game.batch_size)
    conditions = standardise(context.conditions, params)
    maps = augment_maps(key_augment, scale_maps(context.scaling, maps))

    def describe(maps: jax.Array) -> tuple[Any, Any]:
        return (
            compare_spectra(context.guides, maps, context.scaling.std, conditions)
            if context.guides
            else (None, None)
        )

    real = maps, average_blocks(maps, game.size // 2), conditions, describe(maps)[1]

    def generate(weights: Weights) -> Any:
        variables, vectors = _normalise(weights, state.generator.vectors)
        large, small = generator.apply(variables, keys, conditions, context.scaling.std)
        return (large, small, *describe(large)), vectors

    def judge(variables: Any, made: Any) -> Any:
        return discriminator.apply(variables, made[0], made[1], conditions, made[3], decode=False)

    made, pull_back, generator_vectors = jax.vjp(generate, state.generator.weights, has_aux=True)

    def discriminator_loss(weights: Weights) -> Any:
        variables, vectors = _normalise(weights, state.discriminator.vectors)
        on_real: Any = discriminator.apply(variables, *real)
        on_fake = judge(variables, made)
        hinge = _hinge(on_real, 1) + _hinge(on_fake, -1)
        guess = guess_errors(on_real, conditions).sum() / max(conditions.size, 1)
        return hinge + on_real.reconstruction + _READING * guess, (hinge, on_real, on_fake, vectors)

    gradient, (hinge, on_real, on_fake, vectors) = jax.grad(discriminator_loss, has_aux=True)(
        state.discriminator.weights
    )
    critic = _move(state.discriminator, gradient, vectors, optimisers[1])

    eased = ease_in(state.step)

    def generator_loss(made: Any) -> Any:
        judgement = judge(_normalise(critic.weights, critic.vectors)[0], made)
        if game.paper:
            return (-judgement.logits[0].mean(),) * 2
        adversarial = _hinge(judgement, 1)
        guidance = guidance_loss(state.errors, judgement, made[2], made[3], conditions)
        return adversarial + eased * guidance, adversarial

    slopes, adversarial = jax.grad(generator_loss, has_aux=True)(made)
    artist = _move(state.generator, pull_back(slopes)[0], generator_vectors, optimisers[0])
    # Early on, the average forgets the random start quickly.
    averaging = jnp.maximum(
        _PAPER_AVERAGING if game.paper else _AVERAGING, 8 / (state.step.astype(jnp.float32) + 8)
    )
    average: Any = optax.incremental_update(artist.weights, state.average, averaging)
    errors = state.errors and track_errors(
        state.errors, on_real, on_fake, eased * made[2], eased * (made[3] ** 2 - real[3] ** 2), conditions
    )
    losses = {
        "generator_loss": adversarial,
        "discriminator_loss": hinge,
        "reconstruction_loss": on_real.reconstruction,
    }
    return State(state.step + 1, artist, critic, average, errors), losses


@functools.partial(jax.jit, static_argnames="game")
def finished_variables(
    key: jax.Array, average: Weights, params: jax.Array, context: Context, game: Game
) -> Any:
    """The variables to sample with. The paper's batch statistics are frozen, at the training ``params``."""
    if not game.paper:
        return {"params": average}
    vectors = {name: jnp.ones(w.shape[-1], w.dtype) for name, w in average.items() if w.ndim == 4}
    variables, count = _normalise(average, vectors, rounds=30)[0], _FROZEN_PIXELS // game.size**2
    conditions = standardise(context.conditions, params[jax.random.randint(key, (count,), 0, len(params))])
    keys = jax.random.split(key, count)
    _, frozen = game.networks[0].apply(variables, keys, conditions, context.scaling.std, mutable="frozen")
    return {**variables, **frozen}
