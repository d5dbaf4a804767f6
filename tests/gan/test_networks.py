from functools import partial

import jax
import numpy as np
import optax
import pytest
import scipy.ndimage
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

from gan.networks import convolution, fastgan, layers, web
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


def assert_same_layer(ours, theirs, x, kernel):
    """In value and in both gradients."""

    def results(layer):
        y, pull_back = jax.vjp(layer, x, kernel)
        return y, *pull_back(normal(*y.shape, seed=2))

    for found, expected in zip(*jax.jit(lambda: (results(ours), results(theirs)))(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * abs(expected).max())


def textbook_conv(x, kernel, before, after, mode, stride=1):
    x = jax.numpy.pad(x, ((0, 0), (before, after), (before, after), (0, 0)), mode)
    return jax.lax.conv_general_dilated(
        x, kernel, (stride,) * 2, "VALID", None, None, ("NHWC", "HWIO", "NHWC")
    )


@pytest.mark.parametrize(
    ("size", "width", "channels", "features", "in_loop"),
    [
        (6, 3, 16, 12, False),
        (6, 2, 3, 12, False),
        (64, 3, 16, 16, False),
        (67, 2, 16, 32, False),
        (6, 3, 2, 3, True),
    ],
)
def test_every_form_of_the_convolution_is_the_textbook_one(size, width, channels, features, in_loop):
    assert_same_layer(
        partial(convolution.periodic_conv, in_loop=in_loop),
        partial(textbook_conv, before=(width - 1) // 2, after=width // 2, mode="wrap"),
        normal(3, size, size, channels),
        normal(width, width, channels, features, seed=1),
    )


@pytest.mark.parametrize(("size", "width", "stride"), [(64, 3, 1), (128, 4, 2)])
def test_zero_padding_on_the_seam_is_zero_padding(size, width, stride):
    assert_same_layer(
        partial(convolution.zero_padded_conv, stride=stride),
        partial(textbook_conv, before=1, after=1, mode="constant", stride=stride),
        normal(3, size, size, 16),
        normal(width, width, 16, 3, seed=1),
    )


@pytest.mark.parametrize("size", [4, 16])
def test_the_papers_upsampling_repeats_pixels_then_convolves(size):
    x, kernel = normal(1, size, size, 1), normal(3, 3, 1, 2, seed=1)
    repeated = np.kron(x[0, ..., 0], np.ones((2, 2)))
    expected = [scipy.ndimage.correlate(repeated, kernel[..., 0, i], mode="constant") for i in range(2)]
    np.testing.assert_allclose(fastgan.upsample(x, kernel)[0], np.stack(expected, -1), atol=1e-5)


def test_the_web_has_the_gradient_of_its_density():
    potential = web.potentials(normal(1, 2, 64, 64), normal(1, 2, 6) / 10, normal(1, 6))
    check_grads(
        jax.jit(lambda x: web.adhesion_density(x, np.array([1.6, 2.1]), 32)), (potential,), 1, eps=0.02
    )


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
