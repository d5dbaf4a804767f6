"""Four virtual CPU devices give what one gives. The checks run in processes of their own, side by side."""

import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest

import gan
from gan import regression, sampling
from gan.hosts import fetch, read_batches, replicate, split_batch
from gan.networks import convolution, fastgan
from gan.networks.parts import draw_weights
from gan.training import step
from gan.training.checkpoints import flatten_state
from gan.training.setup import first_checkpoint

BATCH = 7


def test_four_devices():
    # Unoptimised code compiles sooner, and these programs are tiny.
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}

    def run(checks):
        command = [sys.executable, __file__, *(check.__name__ for check in checks)]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:
        for checks, done in zip(CHECKS, pool.map(run, CHECKS), strict=True):
            assert done.returncode == 0, done.stderr
            assert done.stdout.split() == [check.__name__ for check in checks]


def random_split():
    rng = np.random.default_rng(0)
    maps = gan.as_maps(rng.lognormal(size=(30, 32, 32, 2)), ("Mgas", "HI"), rng.uniform(1, 2, (30, 2)))
    return gan.split_maps(maps, validation=0.3)


def first_run():
    """The settings, the run and the state before a first step."""
    game, key = step.Game("default", 32, 2, BATCH), jax.random.key(0)
    run = first_checkpoint(key, random_split(), {"conditions": gan.PARAMETERS[:2]}, game)
    return game, run, step.init_state(key, run.context, game)


def on_one_and_four(patch, module, name, watched, function):
    """Both results of ``function``. On four, every batch ``watched(*args)`` of ``module.name`` is split."""
    original, shards = getattr(module, name), []

    def note(sharding):
        shards.append(1 if sharding.is_fully_replicated else sharding.num_devices)

    def noted(*args, **kwargs):
        if len(watched(*args)) > 1:
            jax.debug.inspect_array_sharding(watched(*args), callback=note)
        return original(*args, **kwargs)

    with jax.default_device(jax.devices()[0]):
        expected = function()
    patch.setattr(module, name, noted)
    result = function()
    assert set(shards) == {4}, shards
    return expected, result


def assert_close(expected, result, tolerance):
    """Each array agrees to this share of its own length."""
    for (path, a), b in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(result), strict=True):
        error, length = np.linalg.norm(a - b), np.linalg.norm(a)
        assert error <= tolerance * length, f"{jax.tree_util.keystr(path)}: {error} of {length}"


def gan_step(patch):
    (game, run, start), train = first_run(), random_split().train
    # Errors of zero would switch the guidance losses off.
    start = start._replace(errors=jax.tree.map(lambda x: x + np.float32(0.01), start.errors))

    def advance(rate):
        (batch,) = read_batches(train, train.params.astype("f4"), [np.arange(BATCH)])
        state, context = replicate((start, run.context))
        result = step.train_step(jax.random.key(1), state, batch, context, np.float32(rate), game)
        assert all(x.is_fully_replicated for x in jax.tree.leaves(result))
        return fetch(result)

    def gradients(state):
        """The optimisers' moments. SOAP's eigenvectors are left out: they are not unique."""
        return {
            name: x for name, x in flatten_state(state).items() if "optimiser" in name and "bases" not in name
        }

    def change(new, old):
        return np.concatenate([(new[name] - old[name]).ravel() for name in old])

    def measure():
        (still, _), (moved, losses) = advance(0), advance(1e-3)
        changes = [change(moved[i].weights, start[i].weights) for i in (1, 2)]
        assert all(x.any() for x in changes)
        return gradients(still), (losses, moved.errors, changes)

    expected, result = on_one_and_four(patch, step, "_hinge", lambda judged, _: judged.logits[0], measure)
    assert_close(expected[0], result[0], 1e-3)
    assert_close(expected[1], result[1], 1e-3)


def batch_normalisation(patch):
    """The paper's generator takes its statistics over the whole batch, and none from the padding."""
    network, train, key = fastgan.PaperGenerator(32, 2), random_split().train, jax.random.key(1)
    weights = draw_weights(np.random.default_rng(0), network, key[None], np.zeros((1, 2)), np.ones(2))

    def loss(weights, batch):
        maps, params, keys = split_batch((*batch, jax.random.split(key, BATCH)), BATCH)
        return ((network.apply({"params": weights}, keys, params, np.ones(2))[0] - maps) ** 2).mean()

    def measure():
        (batch,) = read_batches(train, train.params, [np.arange(BATCH)])
        return fetch(jax.jit(jax.value_and_grad(loss))(replicate(weights), batch))

    assert_close(*on_one_and_four(patch, fastgan, "upsample", lambda x, *_: x, measure), 1e-3)


def large_convolution(patch):
    """Maps of this size take other paths on a CPU."""
    rng = np.random.default_rng(0)
    maps, kernel = rng.standard_normal((BATCH, 64, 64, 16), "f4"), rng.standard_normal((3, 3, 16, 16), "f4")

    def loss(kernel, maps):
        return (convolution.periodic_conv(split_batch(maps, BATCH), kernel) ** 2).mean()

    def measure():
        return fetch(jax.jit(jax.value_and_grad(loss, (0, 1)))(*replicate((kernel, maps))))

    assert_close(*on_one_and_four(patch, convolution, "periodic_conv", lambda x, *_: x, measure), 1e-4)


def samples(patch):
    _, run, start = first_run()
    model = dataclasses.replace(run.model, variables={"params": start.average})
    params = random_split().train.params[:BATCH]
    expected, result = on_one_and_four(
        patch, sampling, "unscale_maps", lambda _, x: x, lambda: gan.sample(jax.random.key(1), model, params)
    )
    np.testing.assert_allclose(result, expected, rtol=1e-3, equal_nan=False)
    assert result.shape == (BATCH, 32, 32, 2) and not result.committed


def regressor(patch):
    """Plain descent neither clips nor rescales, so its momentum is a sum of the true gradients."""
    train, validation = (gan.select_maps(part, size=8) for part in random_split()[:2])
    ends, run_epochs = [], regression.run_epochs
    patch.setattr(regression, "_optimizer", lambda rate, steps: optax.sgd(rate, momentum=0.9))
    patch.setattr(regression, "run_epochs", lambda *a, **k: ends.append(run_epochs(*a, **k)) or ends[-1])
    patch.setattr(regression, "_BATCH_PIXELS", 2 * 8**2)  # Five chunks of validation maps.

    def measure():
        trained = gan.train_regressor(
            jax.random.key(0), train, validation, epochs=2, batch_size=BATCH, width=4
        )
        gradients = fetch(ends[-1][0].opt_state)
        assert all(x.any() for x in jax.tree.leaves(gradients))
        return gradients, trained.weights, trained.history

    assert_close(*on_one_and_four(patch, convolution, "periodic_conv", lambda x, *_: x, measure), 1e-3)


CHECKS = (gan_step,), (batch_normalisation, large_convolution, samples, regressor)

if __name__ == "__main__":
    for check in sys.argv[1:]:
        with pytest.MonkeyPatch.context() as monkeypatch:
            globals()[check](monkeypatch)
        print(check, flush=True)
