"""The networks of Andrianomena et al. (2024): FastGAN (Liu et al. 2021) with the paper's conditioning.

They keep what is wrong for periodic fields, such as zero padding and batch normalisation. Maps smaller than
256² drop the finest stages. Kernels are spectrally normalised by the training step, not here.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from gan.networks.convolution import periodic_conv, zero_padded_conv
from gan.networks.layers import average_blocks, unfold_blocks
from gan.networks.parts import Judgement, Network, doublings, draw_noise, leaky, per_map

__all__ = ["FULL_WIDTH", "PaperDiscriminator", "PaperGenerator"]

# The generator's channels at each size, and the discriminator's.
FULL_WIDTH = {4: 1024, 8: 512, 16: 256, 32: 128, 64: 128, 128: 64, 256: 32}
_JUDGING = {256: 16, 128: 32, 64: 64, 32: 128, 16: 256, 8: 512}
_DECODING = {16: 128, 32: 64, 64: 64, 128: 32}
_LATENT, _PLANE, _STD = 256, 64, 0.02


def upsample(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Repeat each pixel and apply a zero-padded 3 x 3 kernel, as one 2 x 2 convolution at the small size."""
    if x.shape[1] < 16:  # Here the work of merging the kernel would outweigh the saving.
        return zero_padded_conv(x.repeat(2, 1).repeat(2, 2), kernel)

    def merge(kernel: jax.Array, axis: int) -> list[jax.Array]:
        """For each of the two fine pixels between two coarse ones, the entries that lie on those."""
        first, middle, last = jnp.unstack(kernel, axis=axis)
        return [jnp.stack([first + middle, last], axis), jnp.stack([first, middle + last], axis)]

    phases = jnp.concatenate([both for rows in merge(kernel, 0) for both in merge(rows, 1)], -1)
    padded = jnp.pad(x, ((0, 0), (1, 0), (1, 0), (0, 0)))
    return unfold_blocks(periodic_conv(padded, phases))[:, 1:-1, 1:-1]


class _FastGAN(Network):
    def channels(self, full: int) -> int:
        return max(1, full * self.width // FULL_WIDTH[self.size])

    def plain(
        self, name: str, x: jax.Array, out: int, width: int = 3, stride: int = 1, pad: bool = True
    ) -> jax.Array:
        kernel = self.weight(name, (width, width, x.shape[-1], out), _STD).astype(self.dtype)
        if pad and width > 1:
            return zero_padded_conv(x.astype(self.dtype), kernel, stride).astype(x.dtype)
        layout = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(x.astype(self.dtype), kernel, (1, 1), "VALID", None, None, layout)
        return y.astype(x.dtype)

    def doubled(self, name: str, x: jax.Array, out: int) -> jax.Array:
        """Nearest-neighbour doubling and a 3 x 3 convolution."""
        kernel = self.weight(name, (3, 3, x.shape[-1], out), _STD)
        return upsample(x.astype(self.dtype), kernel.astype(self.dtype)).astype(x.dtype)

    def normalise(self, name: str, x: jax.Array) -> jax.Array:
        """By the batch's statistics, or by frozen ones where the variables hold them."""
        name = f"{name}_norm"
        if self.has_variable("frozen", name):
            mean, variance = jnp.asarray(self.get_variable("frozen", name))
        else:
            mean = x.mean((0, 1, 2))
            variance = jnp.maximum((x**2).mean((0, 1, 2)) - mean**2, 0)
            if self.is_mutable_collection("frozen"):
                self.put_variable("frozen", name, jnp.stack([mean, variance]))
        scale = (1 + self.weight(name, x.shape[-1:], _STD)) * jax.lax.rsqrt(variance + 1e-5)
        return self.shift(name, (x - per_map(mean[None])) * per_map(scale[None]))

    def gate(self, name: str, x: jax.Array, source: jax.Array) -> jax.Array:
        hidden = nn.silu(self.plain(f"{name}_in", average_blocks(source, 4), x.shape[-1], 4, pad=False))
        return x * nn.sigmoid(self.plain(f"{name}_out", hidden, x.shape[-1], 1))


class PaperGenerator(_FastGAN):
    """The conditions are appended to the latent vector. Call it as :class:`Generator`."""

    @nn.compact
    def __call__(self, keys: jax.Array, conditions: jax.Array, dex: jax.Array) -> tuple[jax.Array, jax.Array]:
        sizes = doublings(8, self.size)
        latent, *planes = draw_noise(keys, [(_LATENT,), *((2, n, n, 1) for n in sizes[::2])])
        noise = dict(zip(sizes[::2], planes, strict=True))
        latent = jnp.concatenate([latent, conditions], -1)
        stem = self.weight("stem", (4, 4, latent.shape[-1], 2 * self.channels(FULL_WIDTH[4])), _STD)
        stages = {4: nn.glu(self.normalise("stem", jnp.einsum("bz,ijzc->bijc", latent, stem)))}
        for n in sizes:
            out = 2 * self.channels(FULL_WIDTH[n])
            x = self.doubled(f"up_{n}", stages[n // 2], out)
            if n in noise:
                x = nn.glu(
                    self.normalise(f"first_{n}", x + self.weight(f"noise_{n}_0", (), 0) * noise[n][:, 0])
                )
                x = self.plain(f"conv_{n}", x, out) + self.weight(f"noise_{n}_1", (), 0) * noise[n][:, 1]
            x = nn.glu(self.normalise(f"up_{n}", x))
            stages[n] = self.gate(f"gate_{n}", x, stages[max(n // 16, 4)]) if n >= min(64, self.size) else x
        large = self.plain("large", stages[self.size], len(dex))
        return large, self.plain("small", stages[self.size // 2], len(dex), 1)


class PaperDiscriminator(_FastGAN):
    """The conditions become one more channel of both inputs. Call it as :class:`Discriminator`."""

    @nn.compact
    def __call__(
        self,
        maps: jax.Array,
        small: jax.Array,
        conditions: jax.Array,
        summary: None = None,
        decode: bool = True,
    ) -> Judgement:
        inputs = [maps, small]
        if conditions.shape[-1]:
            plane = self.shift("plane", self.dense("plane", conditions, _PLANE**2)).reshape(
                -1, _PLANE, _PLANE, 1
            )
            inputs = [
                jnp.concatenate([x, jax.image.resize(plane, (*x.shape[:3], 1), "linear")], -1) for x in inputs
            ]

        def block(name: str, x: jax.Array, out: int, width: int, stride: int = 1) -> jax.Array:
            return leaky(self.normalise(name, self.plain(name, x, out, width, stride)))

        stages = {self.size: leaky(self.plain("first", inputs[0], self.channels(_JUDGING[self.size])))}
        for n in doublings(8, self.size // 2)[::-1]:
            out, above = self.channels(_JUDGING[n]), stages[2 * n]
            x = block(f"conv_{n}", block(f"down_{n}", above, out, 4, 2), out, 3)
            x = (x + block(f"direct_{n}", average_blocks(above, n), out, 1)) / 2
            stages[n] = self.gate(f"gate_{n}", x, stages[min(8 * n, self.size)]) if n <= 32 else x
        large = self.plain("head", block("head_in", stages[8], self.channels(1024), 1), 1, 4, pad=False)

        first, *rest = doublings(8, self.size // 4)[::-1]
        coarse = leaky(self.plain("small_first", inputs[1], self.channels(_JUDGING[2 * first]), 4, 2))
        for n in rest:
            coarse = block(f"small_{n}", coarse, self.channels(_JUDGING[2 * n]), 4, 2)
        logits = jnp.concatenate([large, self.plain("small_head", coarse, 1, 4, pad=False)], -1)

        def error(name: str, x: jax.Array, target: jax.Array) -> jax.Array:
            for n in doublings(16, self.size // 2):
                x = self.doubled(f"{name}_{n}", x, 2 * self.channels(_DECODING[n]))
                x = nn.glu(self.normalise(f"{name}_{n}", x))
            return ((jnp.tanh(self.plain(name, x, maps.shape[-1])) - target) ** 2).mean()

        if not decode:
            return Judgement((logits,), 0.0)
        half = self.size // 2
        return Judgement(
            (logits,),
            error("decode_large", stages[8], small)
            + error("decode_small", coarse, small)
            + error("decode_part", stages[16][:, :8, :8], maps[:, :half, :half]),
        )
