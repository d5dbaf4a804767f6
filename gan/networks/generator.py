"""The default generator: periodic, and each map independent of its batch."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from gan.networks.layers import average_blocks, fold_blocks, interpolate, mix_channels
from gan.networks.parts import Network, doublings, draw_noise, leaky, per_map, with_one
from gan.networks.web import GRID, KNOTS, adhesion_density, potentials

__all__ = ["Generator"]

_LATENT, _STYLE, _LAYERS, _PLANES = 8, 48, 3, 4
_THICKNESS = np.array([1.3, 1.6, 2.1])
# A map's brightest source is at most this many e-folds below its background.
_FAINTEST = 1.0


def _activate(x: jax.Array) -> jax.Array:
    """Near zero mean, so that a step in the next kernel does not shift the whole map."""
    return leaky(x) - 0.3


class Generator(Network):
    """A key and standardised conditions for each map, to scaled maps at full and at half size.

    A few layers of cosmic web feed a pyramid of residual convolutions, which a style made from the conditions
    and a latent vector modulates. Each field is a sum, in linear values, of two diffuse components and one of
    compact sources, so that sharp peaks can sit on a smooth background.
    """

    @nn.compact
    def __call__(self, keys: jax.Array, conditions: jax.Array, dex: jax.Array) -> tuple[jax.Array, jax.Array]:
        """``dex`` is ``(fields,)``: the unit of each scaled field."""
        sizes = doublings(8, self.size)
        shapes = [(_LATENT,), (_LAYERS, GRID, GRID), *((n, n, _PLANES - (n == self.size)) for n in sizes)]
        latent, seeds, *planes = draw_noise(keys, shapes)
        style = jnp.concatenate([latent / 2, conditions], -1)
        for layer in range(2):
            style = nn.silu(self.dense(f"style_{layer}", with_one(style), _STYLE, 1.5))
        style = with_one(jnp.concatenate([style, conditions], -1))

        webs = {self.size: self.web(seeds, style)}
        for n in sizes[:0:-1]:
            webs[n // 2] = average_blocks(webs[n], n // 2)

        means: dict[int, jax.Array] = {}

        def enter(n: int, below: jax.Array | None, inputs: jax.Array, gain: float) -> jax.Array:
            channels = self.width * min(self.size // n, 3)
            x = self.dense(f"input_{n}", inputs, channels, gain)
            if below is not None:
                kernel = self.kernel(f"up_{n}", (1, 1, below.shape[-1], channels), 0.7)
                x += interpolate(mix_channels(below, kernel[0, 0]))
            return self.excite(f"gate_{n}", x, means[n // 4]) if n // 4 in means else x

        x = None
        for n, noise in zip(sizes[:-1], planes, strict=False):
            x = enter(
                n, x, jnp.concatenate([fold_blocks(webs[2 * n]), noise / 2], -1), 1.0 if n == 8 else 0.7
            )
            for block in range(1 if 2 * n == self.size else 2):
                hidden = _activate(self.modulate(f"style_{n}_{block}", x, style))
                x += self.conv(f"conv_{n}_{block}", hidden, x.shape[-1], 0.7)
            x = _activate(self.modulate(f"style_{n}_out", x, style))
            means[n] = x.mean((1, 2))
        assert x is not None
        small = self.dense("small", x, len(dex), 0.5)
        x = self.modulate("style_top", enter(self.size, x, webs[self.size], 1.0), style, normalise=False)
        return self.fields(x, webs[self.size][..., -1:], planes[-1], style, dex), small

    def web(self, seeds: jax.Array, style: jax.Array) -> jax.Array:
        """``(batch, size, size, layers + 1)``: the logarithms of each layer's density and of their mean."""
        amplitudes = 0.1 * self.dense("web_style", style, _LAYERS * KNOTS, 0.1)
        amplitudes += 0.2 * self.weight("web_amplitude", (_LAYERS * KNOTS,), 0)[None]
        shared = self.weight("web_shared", (_LAYERS - 1, KNOTS), 0) / 2 + np.float32(
            np.linspace([1], [-1], KNOTS).T
        )
        potential = potentials(seeds, amplitudes.reshape(-1, _LAYERS, KNOTS), nn.sigmoid(shared) * np.pi / 2)
        density = adhesion_density(potential, _THICKNESS, self.size)
        return (
            jnp.moveaxis(jnp.log(jnp.concatenate([density, density.mean(1, keepdims=True)], 1)), 1, -1) + 0.35
        )

    def modulate(self, name: str, x: jax.Array, style: jax.Array, normalise: bool = True) -> jax.Array:
        if normalise:
            x = x - x.mean((1, 2), keepdims=True)
            x = x * jax.lax.rsqrt((x**2).mean((1, 2, 3), keepdims=True) + 1e-4)
        scale, offset = jnp.split(self.dense(name, style, 2 * x.shape[-1], 0.1), 2, -1)
        return x * per_map(1 + scale) + per_map(offset)

    def fields(
        self, x: jax.Array, web: jax.Array, noise: jax.Array, style: jax.Array, dex: jax.Array
    ) -> jax.Array:
        count = len(dex)

        def planes(values: jax.Array) -> jax.Array:
            """Channels first: a CPU vectorises the last axis, and there are only a few fields."""
            return jnp.moveaxis(values.reshape(len(values), -1, values.shape[-1]), -1, 0)

        level, slope = jnp.split(planes(self.dense("diffuse_style", style, 4 * count, 0.1)), 2)
        diffuse = 0.3 * planes(self.dense("diffuse", nn.silu(x) - 0.2, 2 * count, 0.2))
        diffuse += level + (0.8 + 0.2 * slope) * planes(web)

        hidden = self.dense("source_in", x, self.width, 0.5) + self.dense("source_noise", noise, self.width)
        hidden = _activate(hidden) - 0.1
        offset = per_map(self.dense("source_style", style, self.width, 0.1))
        hidden = _activate(hidden + self.conv("source_conv", hidden, self.width, 0.8) + offset)
        # A galaxy shows in all fields at once, so they share a channel.
        sources = 3 * planes(self.shift("source_out", self.dense("source_out", hidden, count + 1, 0.3)))
        sources = sources[:count] + 1.5 * sources[count:] - 1

        unit = jnp.log(np.float32(10)) * dex[:, None, None]
        background = jnp.maximum(diffuse[:count], diffuse[count:])
        # Sources that sank wholly below the background would get no gradient, and never come back.
        sources += nn.relu(-_FAINTEST / unit - (sources - background).max(-1, keepdims=True))
        parts = diffuse[:count], diffuse[count:], sources
        highest = jax.lax.stop_gradient(jnp.maximum(background, sources))
        total = highest + jnp.log(sum(jnp.exp((part - highest) * unit) for part in parts)) / unit - 0.5
        return jnp.moveaxis(jax.lax.optimization_barrier(total), 0, -1).reshape(*x.shape[:3], count)
