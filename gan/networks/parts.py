"""What the generators and discriminators have in common."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from gan.networks.convolution import periodic_conv
from gan.networks.layers import mix_channels

__all__ = ["Judgement", "Network", "doublings", "draw_noise", "draw_weights", "leaky", "per_map", "with_one"]


class Judgement(NamedTuple):
    """What a discriminator makes of a batch.

    Attributes:
        logits: One array for each head, high for real maps.
        reconstruction: The decoders' summed mean squared errors; 0 unless they were asked for.
        features: ``(batch, n)`` spatial means, which generated maps should match on average.
        guess: ``(batch, conditions)`` read off the maps alone.
    """

    logits: tuple[jax.Array, ...]
    reconstruction: jax.Array | float
    features: jax.Array | None = None
    guess: jax.Array | None = None


class Network(nn.Module):
    """A module whose ``init`` gives each weight's standard deviation, for :func:`draw_weights` to use.

    One draw on the host replaces a hundred random kernels that would take longer to compile than the step.

    Attributes:
        width: Channels at the generator's finest stage, of which all others are multiples.
        dtype: Of the convolutions. Weights, sums and outputs stay in float32.
    """

    size: int
    width: int
    dtype: Any = jnp.float32

    def weight(self, name: str, shape: tuple[int, ...], std: float) -> jax.Array:
        return self.param(name, lambda _: jnp.full(shape, std, jnp.float32))

    def kernel(self, name: str, shape: tuple[int, ...], gain: float) -> jax.Array:
        return self.weight(name, shape, gain / math.sqrt(math.prod(shape[:-1])))

    def dense(self, name: str, x: jax.Array, features: int, gain: float = 1.0) -> jax.Array:
        return mix_channels(x, self.kernel(name, (x.shape[-1], features), gain))

    def conv(self, name: str, x: jax.Array, features: int, gain: float = 1.0, width: int = 3) -> jax.Array:
        kernel = self.kernel(name, (width, width, x.shape[-1], features), gain)
        return periodic_conv(x.astype(self.dtype), kernel).astype(x.dtype)

    def shift(self, name: str, x: jax.Array, std: float = 0.0) -> jax.Array:
        return x + jax.lax.broadcast_to_rank(self.weight(f"{name}_bias", x.shape[-1:], std), x.ndim)

    def excite(self, name: str, x: jax.Array, source: jax.Array) -> jax.Array:
        """Skip-layer excitation, from spatial means: a periodic map has no preferred place."""
        hidden = nn.silu(self.dense(f"{name}_in", with_one(source), 2 * self.width))
        return x * per_map(2 * nn.sigmoid(self.dense(f"{name}_out", hidden, x.shape[-1], 0.1)))


def _weight_stds(network: Network, *inputs: Any) -> Any:
    """Returning the weights alone lets the compiler drop the forward pass."""
    return network.init(jax.random.key(0), *inputs)["params"]


def draw_weights(rng: np.random.Generator, network: Network, *inputs: Any) -> dict[str, np.ndarray]:
    """Random float32 weights by name."""
    stds = jax.device_get(jax.jit(_weight_stds, static_argnums=0)(network, *inputs))
    return {name: std * rng.standard_normal(std.shape, np.float32) for name, std in stds.items()}


def draw_noise(keys: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Standard normals of each of ``shapes`` for each map, from that map's key alone."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    flat = jax.vmap(lambda key: jax.random.normal(key, (ends[-1],), jnp.float32))(keys)
    return [
        part.reshape(-1, *shape) for part, shape in zip(jnp.split(flat, ends[:-1], 1), shapes, strict=True)
    ]


def doublings(smallest: int, largest: int) -> list[int]:
    """The sizes from ``smallest`` to ``largest``."""
    return [smallest << step for step in range((largest // smallest).bit_length())]


def leaky(x: jax.Array) -> jax.Array:
    return nn.leaky_relu(x, 0.2)


def per_map(x: jax.Array) -> jax.Array:
    """``(batch, channels)`` values, ready to broadcast over the pixels."""
    return x[:, None, None]


def with_one(x: jax.Array) -> jax.Array:
    """``(batch, n + 1)``: a leading 1 gives a dense layer its bias."""
    return jnp.concatenate([jnp.ones((len(x), 1), x.dtype), x], -1)
