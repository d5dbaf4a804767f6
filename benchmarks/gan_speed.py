"""The GAN's training step and sampling against the same networks in eager PyTorch, in one process.

Both start from the same weights, work in float32 and share one memory allocator. PyTorch is timed in its
fastest memory layout and, for sampling, its fastest number of maps at a time.
"""

import argparse
import functools
import itertools
import time
from contextlib import nullcontext

import gan_torch
import jax
import numpy as np
import optax
import torch
from harness import header, verdict
from torch.utils.flop_counter import FlopCounterMode

from gan.maps.scaling import Scaling
from gan.maps.symmetries import augment_maps
from gan.model import Model, fit_conditions
from gan.networks.fastgan import FULL_WIDTH
from gan.networks.parts import draw_noise
from gan.sampling import sample
from gan.training.guides import Guides, describe_maps
from gan.training.memory import reusing_memory
from gan.training.step import Context, Game, finished_variables, init_state, train_step

BATCH, MUST, AIM, PAPER_STEPS = 8, 1.3, 2.0, 875_000
LAYOUTS = {"channels_last": torch.channels_last, "contiguous": torch.contiguous_format}


def problem(key, game):
    """Lognormal maps and their context, and random weights in a state where every loss counts."""
    rng = np.random.default_rng(0)
    scaled = rng.standard_normal((BATCH, game.size, game.size, 3), np.float32)
    params = rng.uniform((0.1, 0.6), (0.5, 1.0), (BATCH, 2)).astype(np.float32)
    scaling = Scaling(*np.float32([[0, -5, -22], [10, 5, -12], [0.5, 1, 1.2]]), ("Mgas", "HI", "B"))
    guides = None
    if not game.paper:
        power, summary = jax.device_get(jax.jit(describe_maps)(scaled, scaling.std))
        trend = rng.standard_normal((3, power[0].size), np.float32)
        guides = Guides(1 + abs(power).max(0), trend, summary.mean(0), 3 + summary.std(0))
    context = Context(scaling, fit_conditions(params, ("Omega_m", "sigma_8")), guides)
    state = init_state(key, context, game)
    errors = {name: x + rng.uniform(0, 0.05, x.shape).astype(x.dtype) for name, x in state.errors.items()}
    state = state._replace(step=np.int32(1000), errors=errors)
    return (10 ** (scaled * scaling.std + scaling.mean), params), context, state


def difference(ours, theirs):
    """The norm of the difference of two dicts of arrays, relative to that of the first."""
    theirs = {name: gan_torch.to_jax(x) for name, x in theirs.items()}
    squares = [(np.sum(np.square(x - theirs[name])), np.sum(np.square(x))) for name, x in ours.items()]
    return np.sqrt(np.divide(*np.sum(squares, 0)))


def step_differences(start, state, losses, peer, peer_losses):
    """After one step each. Our gradients are read from the optimisers' first running means."""
    found = {"losses": max(difference({name: x}, peer_losses) for name, x in losses.items())}
    for role in ("generator", "discriminator"):
        player, weights = getattr(state, role), getattr(peer, role).weights
        theirs = {name: w.grad for name, w in weights.items()}
        if means := optax.tree_utils.tree_get_all_with_path(player.optimiser, "mu"):
            ours = {name: 2 * x for _, mu in means for name, x in mu.items() if isinstance(x, np.ndarray)}
        else:
            squares = optax.tree_utils.tree_get(player.optimiser, "squares")
            ours = {
                name: np.sqrt(x / 0.02).reshape(player.weights[name].shape) for name, x in squares.items()
            }
            theirs = {name: x.abs() for name, x in theirs.items()}
        found[f"{role}'s gradient"] = difference(ours, theirs)
        before = getattr(start, role).weights
        found[f"{role}'s update"] = difference(
            {name: w - before[name] for name, w in player.weights.items()},
            {name: w - gan_torch.from_jax(before[name], w.device) for name, w in weights.items()},
        )
    return found


class Bench:
    def __init__(self, options):
        self.clock = time.process_time if options.cpu_time else time.perf_counter
        self.same = True
        self.repeats, self.device = options.repeats, "cuda" if jax.default_backend() == "gpu" else "cpu"
        if jax.default_backend() != "cpu" and not torch.cuda.is_available():
            raise SystemExit(
                "PyTorch cannot use JAX's device: install its CUDA build, or set JAX_PLATFORMS=cpu"
            )
        # Both multiply in TF32 on a GPU, and both flush denormal numbers on a CPU, as XLA always does.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
        torch.set_flush_denormal(True)
        self.tensor = lambda x: torch.tensor(np.asarray(x), device=self.device)
        matrix = np.ones((8192 if self.device == "cuda" else 1536,) * 2, np.float32)
        products = [functools.partial(jax.jit(jax.numpy.matmul), *[jax.device_put(matrix)] * 2)]
        products.append(functools.partial(torch.matmul, *[self.tensor(matrix)] * 2))
        self.rate = 2 * len(matrix) ** 3 / min(self.seconds(product) for product in products * 5)
        print(f"The faster matrix product does {self.rate / 1e9:.0f} GFLOP/s.", flush=True)

    def seconds(self, function):
        # Idle threads spin for a while, and would take cores from the other library.
        time.sleep(0.03)
        start = self.clock()
        jax.block_until_ready(function())
        if self.device == "cuda":
            torch.cuda.synchronize()
        return self.clock() - start

    def check(self, what, differences):
        """Rounding flips some ReLUs, and the sign of tiny gradients, which is all that a first update sees.

        At the paper's full size, PyTorch's two layouts differ from each other by 2% in the gradient.
        """
        limits, other = {"gradient": 0.05, "update": 0.3}, 0.05 if self.device == "cuda" else 1e-3
        same = all(x < limits.get(name.split()[-1], other) for name, x in differences.items())
        verdict(f"same {what}", ", ".join(f"{name} {x:.1e}" for name, x in differences.items()), same)
        self.same &= same

    def race(self, what, ours, peers, compiling, repeats):
        """``ours`` takes turns with the fastest of ``peers``, so that both meet the same load."""
        with FlopCounterMode(display=False) as counter:
            next(iter(peers.values()))()
        trials = {
            name: min(self.seconds(peer) for _ in range(1 + repeats // 4)) for name, peer in peers.items()
        }
        best = min(trials, key=trials.get)
        rounds = [(self.seconds(ours), self.seconds(peers[best])) for _ in range(repeats)]
        (mine, theirs), ratios = np.median(rounds, 0), np.divide(*np.transpose(rounds)[::-1])
        flops = counter.get_total_flops()
        print(
            f"{what}: {1e3 * mine:.1f} ms, first call {compiling:.0f} s; PyTorch {1e3 * theirs:.1f} ms\n"
            f"  PyTorch's trials: {'; '.join(f'{name} {1e3 * x:.0f} ms' for name, x in trials.items())}\n"
            f"  limit: its {flops / 1e9:.1f} GFLOP at that rate take {1e3 * flops / self.rate:.1f} ms"
        )
        figure = f"{theirs / mine:.2f}x ({ratios.min():.2f} to {ratios.max():.2f} in {repeats} rounds)"
        verdict(f"{what}, {MUST}x PyTorch (aim {AIM}x)", figure, theirs / mine >= MUST)
        return mine

    def noise(self, keys, peer):
        return list(map(self.tensor, jax.jit(lambda x: draw_noise(x, peer.generator.noise_shapes))(keys)))

    def training(self, key, game, batch, context, start):
        # At the paper's own rate, the discriminator's first update amplifies rounding in what follows.
        rate, state, losses = np.float32(2e-6 if game.paper else 2e-3), jax.device_put(start), None
        on_device = jax.device_put((batch, context))

        def ours():
            nonlocal state, losses
            state, losses = train_step(key, state, *on_device, rate, game)
            return state

        compiling = self.seconds(ours)
        peers = {
            name: gan_torch.Trainer(start, context, float(rate), game, self.device, layout)
            for name, layout in LAYOUTS.items()
        }
        key_augment, key_noise = jax.random.split(jax.random.fold_in(key, start.step))
        maps, params = map(self.tensor, batch)
        noise = self.noise(jax.random.split(key_noise, BATCH), peers["contiguous"])
        turned, result = (
            self.tensor(augment_maps(key_augment, batch[0])),
            jax.tree.map(np.array, (state, losses)),
        )
        for name, peer in peers.items():
            self.check(
                f"step, {name}", step_differences(start, *result, peer, peer.step(turned, params, noise))
            )
        steps = {name: lambda p=peer: p.step(gan_torch.augment(maps), params) for name, peer in peers.items()}
        seconds = self.race(f"step on {BATCH} maps", ours, steps, compiling, self.repeats)
        print(f"  the paper's {PAPER_STEPS:,} steps would take {PAPER_STEPS * seconds / 3600:.1f} hours")

    def sampling(self, key, game, batch, context, start):
        params, scaling = batch[1], context.scaling
        variables = finished_variables(key, start.average, params, context, game)
        model = Model(
            variables, scaling, context.conditions, params, {}, game.recipe, game.size, game.width, "", 25.0
        )
        ours = functools.partial(sample, key, model, params)
        compiling, values, calls = self.seconds(ours), self.tensor(params), {}
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(BATCH))
        peers = {
            name: gan_torch.Sampler(variables, scaling, context.conditions, game, self.device, layout)
            for name, layout in LAYOUTS.items()
        }
        noise, logs = self.noise(keys, peers["contiguous"]), np.log10(ours())
        errors = {
            name: np.log10(peer.sample(values, noise).cpu().numpy()) - logs for name, peer in peers.items()
        }
        self.check("maps, rms in dex", {name: np.sqrt(np.mean(x**2)) for name, x in errors.items()})
        for (name, peer), chunk in itertools.product(peers.items(), (BATCH, 2)):
            calls[f"{name} by {chunk}"] = lambda p=peer, n=chunk: torch.cat(
                [p.sample(x) for x in values.split(n)]
            )
        self.race(f"sampling {BATCH} maps", ours, calls, compiling, 2 * self.repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", choices=("default", "paper"), default="default")
    parser.add_argument("--size", type=int, choices=(32, 64, 128, 256), default=256)
    parser.add_argument("--width", type=int, help="by default 16, or the paper's own")
    parser.add_argument("--repeats", type=int, help="timed steps; by default 10, or 3 of the paper's")
    parser.add_argument("--only", choices=("training", "sampling"))
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, on one busy core")
    parser.add_argument("--plain-malloc", action="store_true", help="leave the allocator as it is, for both")
    options = parser.parse_args()
    paper = options.recipe == "paper"
    options.repeats = options.repeats or (3 if paper else 10)
    game = Game(
        options.recipe, options.size, options.width or (FULL_WIDTH[options.size] if paper else 16), BATCH
    )
    with nullcontext() if options.plain_malloc else reusing_memory(whole_process=True):
        header(f"GAN speed: {game.recipe} recipe at {game.size}², width {game.width}", "torch")
        bench, key = Bench(options), jax.random.key(0)
        inputs = problem(key, game)
        for part in [options.only] if options.only else ["training", "sampling"]:
            getattr(bench, part)(key, game, *inputs)
    if not bench.same:
        raise SystemExit("gan_torch.py does not compute what the library does")


if __name__ == "__main__":
    main()
