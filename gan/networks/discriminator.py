"""The default discriminator: periodic, with no statistics shared across a batch."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from gan.networks.layers import average_blocks, fold_blocks, unfold_blocks
from gan.networks.parts import Judgement, Network, doublings, leaky, per_map, with_one

__all__ = ["Discriminator"]

_DECODED = 32
# In standard deviations of a field: contrasts beyond this are compressed.
_FAINT = 0.1


def _arcsinh(x: jax.Array) -> jax.Array:
    """A CPU vectorises this form, but not ``jnp.arcsinh``."""
    sign = jnp.where(x < 0, -1, 1).astype(x.dtype)
    return sign * jnp.log(sign * x + jnp.sqrt(x**2 + 1))


def _with_contrast(x: jax.Array) -> jax.Array:
    """Add each pixel's excess over its neighbours, compressed so that peaks do not hide faint ripples."""
    planes = jnp.moveaxis(x, -1, 0)
    around = sum(jnp.roll(planes, side, axis) for side in (1, -1) for axis in (2, 3))
    return jnp.moveaxis(jnp.concatenate([planes, _arcsinh((planes - around / 4) / _FAINT) / 2]), 0, -1)


class Discriminator(Network):
    """Scaled maps at two sizes, to logits for the patches at every scale and for each whole map.

    The heads are, in order: each stage of the large branch, the small branch, and the whole map. Only they
    see the conditions, so the same features also serve to guess those.
    """

    @nn.compact
    def __call__(
        self,
        maps: jax.Array,
        small: jax.Array,
        conditions: jax.Array,
        summary: jax.Array,
        decode: bool = True,
    ) -> Judgement:
        """``summary`` is ``(batch, n)`` standardised statistics of each map."""
        style = with_one(nn.silu(self.dense("style", with_one(conditions), 32, 1.5)))

        def head(name: str, x: jax.Array) -> jax.Array:
            direction = self.shift(name, self.dense(name, style, x.shape[-1] + 1, 0.1), x.shape[-1] ** -0.5)
            return jnp.einsum("bijc,bc->bij", x, direction[:, 1:]) + per_map(direction[:, 0])

        def residual(name: str, x: jax.Array) -> jax.Array:
            return x + leaky(self.shift(name, self.conv(name, x, x.shape[-1])))

        def halve(name: str, x: jax.Array, channels: int, factor: int = 2) -> jax.Array:
            return leaky(self.shift(name, self.dense(name, fold_blocks(x, factor), channels, 1.4)))

        x = self.conv("first", fold_blocks(_with_contrast(maps)), 2 * self.width, 1.4, width=2)
        x, stages = leaky(self.shift("first", x, 0.3)), {}
        means: list[jax.Array] = []
        for depth, n in enumerate(doublings(8, self.size // 2)[::-1]):
            if depth:
                x = halve(f"down_{n}", x, self.width * min(depth + 2, 4))
            x = residual(f"conv_{n}", x)
            if depth > 1 or n == 8:
                x = self.excite(f"gate_{n}", x, means[max(depth - 2, 0)])
            stages[n] = x
            means.append(x.mean((1, 2)))

        coarse = halve("small_in", small, 2 * self.width, min(4, self.size // 16))
        coarse = residual("small_conv", coarse)
        while coarse.shape[1] > 8:
            coarse = halve(f"small_down_{coarse.shape[1] // 2}", coarse, 2 * self.width)

        def layer(name: str, x: jax.Array, gain: float) -> jax.Array:
            return leaky(self.shift(name, self.dense(name, x, 8 * self.width, gain)))

        features = jnp.concatenate(means, -1)
        hidden = layer("whole_in", jnp.concatenate([2 * features, summary / 2], -1), 1.4)
        whole = self.dense("whole", hidden, 8 * self.width, 1.4) + self.dense(
            "whole_style", style, 8 * self.width, 0.1
        )
        guess = conditions
        if conditions.shape[-1]:
            guess = self.dense(
                "guess", with_one(hidden + layer("guess_in", hidden, 1.0)), guess.shape[-1], 0.1
            )

        def error(name: str, x: jax.Array, target: jax.Array) -> jax.Array:
            factor = min(target.shape[1], _DECODED) // 8
            hidden = leaky(self.shift(name, self.dense(name, x, 4 * self.width)))
            decoded = unfold_blocks(
                self.dense(f"{name}_out", hidden, factor**2 * maps.shape[-1], 0.3), factor
            )
            return ((decoded - average_blocks(target, 8 * factor)) ** 2).mean()

        reconstruction: jax.Array | float = 0.0
        if decode:
            # Real maps are rolled at random, so a fixed quadrant is a random one.
            half = self.size // 2
            reconstruction = (
                error("decode_large", stages[8], small)
                + error("decode_small", coarse, small)
                + error("decode_part", stages[16][:, :8, :8], maps[:, :half, :half])
            )
        logits = [head(f"head_{n}", x) for n, x in stages.items()]
        logits += [head("head_small", coarse), head("head_whole", per_map(leaky(whole)))]
        return Judgement(tuple(logits), reconstruction, features, guess)
