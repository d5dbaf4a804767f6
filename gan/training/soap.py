"""SOAP (Vyas et al. 2024, arXiv:2409.11321): Adam in the eigenbasis of each weight's gradients.

A few directions, such as the threshold of the compact sources, dominate a generator's gradient. Adam and Muon
oscillate along them and starve the rest; here they get small steps of their own.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

__all__ = ["soap"]

_DECAY, _REFRESH, _LONGEST_AXIS = 0.98, 20, 256


class SoapState(NamedTuple):
    """For each weight: the rotated gradient's mean square, and a Gram matrix and its basis by axis."""

    steps: jax.Array
    squares: dict[str, jax.Array]
    grams: dict[str, dict[int, jax.Array]]
    bases: dict[str, dict[int, jax.Array]]


def _as_tensor(weight: jax.Array) -> jax.Array:
    """A kernel's pixels form one axis."""
    return weight.reshape(-1, *weight.shape[-2:]) if weight.ndim > 2 else weight


def _rotate(x: jax.Array, bases: dict[int, jax.Array], side: int) -> jax.Array:
    """Each product moves the first axis to the end, so that none needs a transpose."""
    for axis in range(x.ndim):
        x = jnp.tensordot(x, bases[axis], (0, side)) if axis in bases else jnp.moveaxis(x, 0, -1)
    return x


def _precondition() -> optax.GradientTransformation:
    def init(weights: Any) -> SoapState:
        squares = {name: jnp.zeros_like(_as_tensor(weight)) for name, weight in weights.items()}
        bases = {
            name: {
                i: jnp.eye(n, dtype=x.dtype)
                for i, n in enumerate(x.shape)
                if x.ndim > 1 and 1 < n <= _LONGEST_AXIS
            }
            for name, x in squares.items()
        }
        return SoapState(jnp.zeros((), jnp.int32), squares, jax.tree.map(jnp.zeros_like, bases), bases)

    def update(gradients: Any, state: Any, weights: Any = None) -> tuple[Any, SoapState]:
        count, updates, squares, grams = state.steps + 1, {}, {}, {}
        correction = 1 - _DECAY ** count.astype(jnp.float32)
        for name, gradient in gradients.items():
            x, bases = _as_tensor(gradient), state.bases[name]
            rotated = _rotate(x, bases, 0)
            square = squares[name] = _DECAY * state.squares[name] + (1 - _DECAY) * rotated**2
            scaled = rotated * jax.lax.rsqrt(square / correction + 1e-6 * square.mean() + 1e-20)
            updates[name] = _rotate(scaled, bases, 1).reshape(gradient.shape)
            grams[name] = {
                axis: _DECAY * gram + jnp.tensordot(x, x, [[i for i in range(x.ndim) if i != axis]] * 2)
                for axis, gram in state.grams[name].items()
            }

        def eigenvectors(gram: jax.Array) -> jax.Array:
            return jnp.linalg.eigh(gram, symmetrize_input=False)[1]

        due = (count % _REFRESH == 0) | ((count < _REFRESH) & (count % 4 == 1))
        bases = jax.lax.cond(due, lambda: jax.tree.map(eigenvectors, grams), lambda: state.bases)
        return updates, SoapState(count, squares, grams, bases)

    return optax.GradientTransformation(init, update)


def soap(learning_rate: Any, momentum: float, weight_decay: float) -> optax.GradientTransformation:
    """For a flat dict of weights. Momentum comes after the rotation, so a new basis does not disturb it."""
    return optax.chain(
        _precondition(),
        optax.trace(momentum, nesterov=True),
        optax.scale(1 - momentum),
        optax.add_decayed_weights(weight_decay),
        optax.scale(-learning_rate),
    )
