import chex
import jax
import numpy as np
import optax
import pytest
import scipy.ndimage
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

from gan.networks import fastgan, layers, web
from gan.networks.discriminator import Discriminator
from gan.networks.generator import Generator
from gan.networks.parts import draw_weights
from gan.training.soap import soap

KEYS, DEX = jax.random.split(jax.random.key(0), 1), np.ones(3, "f4")


def normal(*shape, seed=0):
    return jax.numpy.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def shapes(network, *inputs):
    return jax.eval_shape(network.init, KEYS[0], *inputs)["params"]


def test_the_papers_networks_have_fastgans_sizes():
    maps, none = np.zeros((1, 256, 256, 3), "f4"), np.zeros((1, 0), "f4")
    generator = shapes(fastgan.PaperGenerator(256, 32), KEYS, none, DEX)
    judge = shapes(fastgan.PaperDiscriminator(256, 32), maps, maps[:, ::2, ::2], none)
    decoders = sum(w.size for name, w in judge.items() if name.startswith("decode"))
    assert sum(w.size for w in generator.values()) == 29_127_846
    assert (sum(w.size for w in judge.values()) - decoders, decoders) == (8_386_672, 3_139_488)


@pytest.mark.parametrize(("size", "conditions", "fields"), [(32, 0, 1), (128, 6, 3)])
@pytest.mark.parametrize(
    "pair", [(Generator, Discriminator), (fastgan.PaperGenerator, fastgan.PaperDiscriminator)]
)
def test_networks_fit_together(pair, size, conditions, fields):
    given = np.zeros((1, conditions), "f4")
    (large, small), _ = jax.eval_shape(pair[0](size, 4).init_with_output, KEYS[0], KEYS, given, DEX[:fields])
    assert (large.shape, small.shape) == ((1, size, size, fields), (1, size // 2, size // 2, fields))
    judgement, _ = jax.eval_shape(
        pair[1](size, 4).init_with_output, KEYS[0], large, small, given, normal(1, 5)
    )
    assert judgement.reconstruction.shape == () and all(len(logits) == 1 for logits in judgement.logits)


def test_upsampling_is_periodic_bilinear_interpolation():
    x = normal(1, 5, 5, 1)
    expected = scipy.ndimage.zoom(x[0, ..., 0], 2, order=1, mode="grid-wrap", grid_mode=True)
    np.testing.assert_allclose(layers.interpolate(x)[0, ..., 0], expected, atol=1e-5)
    check_grads(jax.jit(layers.interpolate), (x,), 1, eps=1.0)


@pytest.mark.parametrize(("width", "channels"), [(3, 16), (2, 3)])
def test_the_fast_convolution_has_the_gradients_of_a_product_over_patches(width, channels):
    x, kernel, slope = normal(2, 6, 6, channels), normal(width, width, channels, 12), normal(2, 6, 6, 12)

    def results(in_loop):
        y, pull_back = jax.vjp(lambda *a: layers.periodic_conv(*a, in_loop=in_loop), x, kernel)
        return y, pull_back(slope)

    chex.assert_trees_all_close(*jax.jit(lambda: (results(False), results(True)))(), atol=2e-4, rtol=1e-4)


def test_the_papers_upsampling_repeats_pixels_then_convolves():
    x, kernel = normal(1, 4, 4, 1), normal(3, 3, 1, 1, seed=1)
    expected = scipy.ndimage.correlate(
        np.kron(x[0, ..., 0], np.ones((2, 2))), kernel[..., 0, 0], mode="constant"
    )
    doubled = fastgan.upsample(x, kernel)
    np.testing.assert_allclose(doubled[0, ..., 0], expected, atol=1e-5)


def test_the_discriminator_has_no_edges():
    network, maps, rest = Discriminator(32, 4), normal(2, 32, 32, 3), (normal(2, 2), normal(2, 5))
    weights = {"params": draw_weights(np.random.default_rng(0), network, maps, maps[:, ::2, ::2], *rest)}
    judge = jax.jit(lambda x: network.apply(weights, x, layers.average_blocks(x, 16), *rest).logits)
    for before, after in zip(judge(maps), judge(np.roll(maps, (8, 12), (1, 2))), strict=True):
        shift = np.array([8, 12]) * before.shape[1] // 32
        np.testing.assert_allclose(np.roll(before, shift, (1, 2)), after, atol=1e-4)


@pytest.mark.parametrize("size", [64, 256])
def test_a_plane_wave_collapses_as_burgers_equation_says(size):
    """In one dimension the density is the variance of the starting places of what arrives, over s²."""
    wave = lambda q: 30 * np.cos(2 * np.pi * q / 64)  # noqa: E731
    potential = np.broadcast_to(wave(np.arange(64)), (1, 1, 64, 64)).astype("f4")
    x, offsets = (np.arange(size) + 0.5) * 64 / size - 0.5, np.linspace(-32, 32, 2001)
    weights = scipy.special.softmax((wave(x[:, None] + offsets) - offsets**2 / 2) / 3**2, axis=1)
    expected = (weights @ offsets**2 - (weights @ offsets) ** 2) / 3**2
    density = web.adhesion_density(potential, np.array([3.0]), size)[0, 0, 5]
    np.testing.assert_allclose(density - 0.02, expected, rtol=0.01)
    assert expected.max() > 1.3


@jax.jit
def log_density(noise, amplitude):
    potential = web.potentials(
        noise, jax.numpy.full((1, 2, web.KNOTS), amplitude), np.ones((1, web.KNOTS), "f4")
    )
    return jax.numpy.log(web.adhesion_density(potential, np.array([1.4, 2.4]), 32))


@settings(max_examples=10, deadline=None)
@given(seed=st.integers(0, 1000), amplitude=st.floats(-5, 5), shift=st.integers(1, 31))
def test_any_web_is_finite_and_periodic(seed, amplitude, shift):
    noise = normal(1, 2, 64, 64, seed=seed)
    logs, slope = jax.jvp(lambda a: log_density(noise, a), (np.float32(amplitude),), (np.float32(1),))
    assert np.isfinite(logs).all() and np.isfinite(slope).all()
    rolled = log_density(np.roll(noise, 2 * shift, -1), np.float32(amplitude))
    np.testing.assert_allclose(rolled, np.roll(logs, shift, -1), atol=0.05)


def test_soap_solves_a_problem_too_ill_conditioned_for_adam():
    left, right = (np.linalg.qr(normal(8, 8, seed=s))[0] * np.geomspace(1, 10, 8, dtype="f4") for s in (1, 2))
    target, rates = normal(8, 8), optax.linear_schedule(0.05, 0, 400)

    def error(build):
        def step(carry, i):
            weights, state = carry
            gradient = jax.grad(lambda w: ((left.T @ (w["w"] - target) @ right) ** 2).sum())(weights)
            updates, state = build(rates(i)).update(gradient, state, weights)
            return (optax.apply_updates(weights, updates), state), None

        start = {"w": np.zeros((8, 8), "f4")}
        return abs(
            jax.lax.scan(step, (start, build(0.0).init(start)), np.arange(400))[0][0]["w"] - target
        ).mean()

    assert error(lambda rate: soap(rate, 0.6, 0.0)) < error(optax.adam) / 2
