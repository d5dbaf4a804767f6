"""The GAN's networks and training step in eager PyTorch, as a peer for gan_speed.py.

Maps are (batch, channels, size, size) and kernels (out, in, height, width), in either memory layout.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

from gan.networks.generator import _FAINTEST, _THICKNESS
from gan.networks.parts import doublings
from gan.networks.web import _EXPONENT, GRID, KNOTS
from gan.training.guidance import _EASING_STEPS
from gan.training.guides import _bands

LAYERS = len(_THICKNESS)


def leaky(x):
    return F.leaky_relu(x, 0.2)


def per_map(x):
    return x[..., None, None]


def with_one(x):
    return F.pad(x, (1, 0), value=1.0)


def wrap(x, before=1, after=1):
    """Circular padding that keeps the memory layout."""
    if x.is_contiguous():
        return F.pad(x, (before, after) * 2, mode="circular")
    size, x = x.shape[-1], x.permute(0, 2, 3, 1)
    x = torch.cat([x[:, size - before :], x, x[:, :after]], 1)
    return torch.cat([x[:, :, size - before :], x, x[:, :, :after]], 2).permute(0, 3, 1, 2)


def from_jax(weight, device, layout=torch.contiguous_format):
    weight = torch.tensor(np.asarray(weight), device=device)
    return weight.permute(3, 2, 0, 1).clone(memory_format=layout) if weight.ndim == 4 else weight


def to_jax(weight):
    return (weight.permute(2, 3, 1, 0) if weight.ndim == 4 else weight).detach().cpu().numpy()


def as_rows(kernel):
    """One row for each output channel, without a copy."""
    return (kernel if kernel.is_contiguous() else kernel.permute(0, 2, 3, 1)).flatten(1)


class Network:
    def __init__(self, weights, size, device, layout):
        self.size, self.device, self.layout = size, device, layout
        self.weights = {name: from_jax(w, device, layout).requires_grad_() for name, w in weights.items()}
        self.w = self.weights

    def constant(self, values):
        return torch.tensor(np.asarray(values), dtype=torch.float32, device=self.device)

    def arranged(self, x):
        return x.contiguous(memory_format=self.layout)

    def normalise_kernels(self, keep=True):
        """The default recipe uses its kernels as they are."""

    def dense(self, name, x):
        weight, bias = self.w[name].T, self.w.get(f"{name}_bias")
        if x.ndim == 2:
            return F.linear(x, weight, bias)
        if self.layout == torch.channels_last:
            return F.linear(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)
        return F.conv2d(x, per_map(weight), bias)

    def conv(self, name, x):
        width = self.w[name].shape[-1]
        return F.conv2d(wrap(x, (width - 1) // 2, width // 2), self.w[name], self.w.get(f"{name}_bias"))

    def excite(self, name, x, source):
        hidden = F.silu(self.dense(f"{name}_in", with_one(source)))
        return x * per_map(2 * torch.sigmoid(self.dense(f"{name}_out", hidden)))

    def fold(self, x, factor=2):
        batch, _, size, _ = x.shape
        blocks = x.unflatten(3, (-1, factor)).unflatten(2, (-1, factor))
        if self.layout == torch.channels_last:
            return blocks.permute(0, 2, 4, 3, 5, 1).flatten(3).permute(0, 3, 1, 2)
        return blocks.permute(0, 3, 5, 1, 2, 4).reshape(batch, -1, size // factor, size // factor)


class Generator(Network):
    def __init__(self, *args):
        super().__init__(*args)
        size, self.sizes = self.size, doublings(8, self.size)
        self.noise_shapes = [(8,), (LAYERS, GRID, GRID), *((n, n, 4 - (n == size)) for n in self.sizes)]
        k = np.hypot(np.fft.fftfreq(GRID, 1 / GRID)[:, None], np.arange(GRID // 2 + 1))
        octaves = np.log2(np.maximum(k, 1))
        self.hats = self.constant([np.interp(octaves, np.arange(KNOTS), row) for row in np.eye(KNOTS)])
        density = 15.5 * np.maximum(k, 1.6) ** -0.75 * np.exp(-((k / 25) ** 2)) * (k > 0)
        self.start = self.constant(density / (np.maximum(k, 1.5) * 2 * np.pi / GRID) ** 2)
        centres = (np.arange(-2, size + 2) + 0.5) * GRID / size - 0.5
        distance = (centres[:, None] - np.arange(GRID) + GRID / 2) % GRID - GRID / 2
        self.variance = self.constant(per_map(_THICKNESS**2))
        self.blur = self.constant(np.exp(-(distance**2) / 2 / per_map(_THICKNESS**2)))
        self.shared = self.constant(np.linspace(1, -1, KNOTS))

    def web(self, seeds, style):
        amplitudes = 0.1 * self.dense("web_style", style) + 0.2 * self.w["web_amplitude"]
        gains = torch.tensordot(amplitudes.unflatten(1, (LAYERS, KNOTS)), self.hats, 1).exp()
        angles = torch.sigmoid(self.w["web_shared"] / 2 + self.shared) * math.pi / 2
        angles, modes = torch.tensordot(angles, self.hats, 1), torch.fft.rfft2(seeds)
        modes = torch.cat([modes[:, :1], modes[:, :1] * angles.sin() + modes[:, 1:] * angles.cos()], 1)
        potential = torch.fft.irfft2(modes * (self.start * gains))
        blur, variance = self.blur, self.variance
        blurred = blur @ torch.exp(_EXPONENT * torch.tanh(potential / variance / _EXPONENT)) @ blur.mT
        flow = variance * (self.size / GRID) ** 2 * blurred.log()
        flow = (flow[..., :-2, :] + 2 * flow[..., 1:-1, :] + flow[..., 2:, :]) / 4
        flow = (flow[..., :-2] + 2 * flow[..., 1:-1] + flow[..., 2:]) / 4
        centre = 1 - 2 * flow[..., 1:-1, 1:-1]
        rows = flow[..., 2:, 1:-1] + flow[..., :-2, 1:-1] + centre
        columns = flow[..., 1:-1, 2:] + flow[..., 1:-1, :-2] + centre
        slope = flow[..., 2:, :] - flow[..., :-2, :]
        density = rows * columns - ((slope[..., 2:] - slope[..., :-2]) / 4) ** 2
        density = (density + torch.sqrt(density**2 + 1e-3)) / 2 + 0.02
        return self.arranged(torch.cat([density, density.mean(1, keepdim=True)], 1).log() + 0.35)

    def modulate(self, name, x, style, normalise=True):
        scale, offset = per_map(self.dense(name, style)).chunk(2, 1)
        scale = 1 + scale
        if normalise:
            x = x - x.mean((2, 3), keepdim=True)
            scale = scale * torch.rsqrt(x.square().mean((1, 2, 3), keepdim=True) + 1e-4)
        return torch.addcmul(offset, x, scale)

    def __call__(self, noise, conditions, dex):
        latent, seeds, *planes = noise
        planes = [self.arranged(plane.permute(0, 3, 1, 2)) for plane in planes]
        style = torch.cat([latent / 2, conditions], 1)
        for layer in range(2):
            style = F.silu(self.dense(f"style_{layer}", with_one(style)))
        style = with_one(torch.cat([style, conditions], 1))
        webs, means = {self.size: self.web(seeds, style)}, {}
        for n in self.sizes[:1:-1]:
            webs[n // 2] = F.avg_pool2d(webs[n], 2)

        def enter(n, below, inputs):
            x = self.dense(f"input_{n}", inputs)
            if below is not None:
                below = wrap(F.conv2d(below, self.w[f"up_{n}"]))
                x = x + F.interpolate(below, scale_factor=2, mode="bilinear")[..., 2:-2, 2:-2]
            return self.excite(f"gate_{n}", x, means[n // 4]) if n // 4 in means else x

        x = None
        for n, plane in zip(self.sizes[:-1], planes, strict=False):
            x = enter(n, x, torch.cat([self.fold(webs[2 * n]), plane / 2], 1))
            for block in range(1 if 2 * n == self.size else 2):
                hidden = leaky(self.modulate(f"style_{n}_{block}", x, style)) - 0.3
                x = x + self.conv(f"conv_{n}_{block}", hidden)
            x = leaky(self.modulate(f"style_{n}_out", x, style)) - 0.3
            means[n] = x.mean((2, 3))
        small, web = self.dense("small", x), webs[self.size]
        x = self.modulate("style_top", enter(self.size, x, web), style, normalise=False)

        level, slope = per_map(self.dense("diffuse_style", style)).chunk(2, 1)
        diffuse = self.dense("diffuse", F.silu(x) - 0.2).contiguous()
        diffuse = 0.3 * diffuse + level + (0.8 + 0.2 * slope) * web[:, -1:].contiguous()
        hidden = leaky(self.dense("source_in", x) + self.dense("source_noise", planes[-1])) - 0.4
        offset = per_map(self.dense("source_style", style))
        hidden = leaky(hidden + self.conv("source_conv", hidden) + offset) - 0.3
        sources, unit = 3 * self.dense("source_out", hidden).contiguous(), per_map(math.log(10) * dex)
        sources, diffuse = sources[:, :-1] + 1.5 * sources[:, -1:] - 1, diffuse.chunk(2, 1)
        brightest = (sources - torch.maximum(*diffuse)).amax((2, 3), keepdim=True)
        parts = torch.stack([*diffuse, sources + F.relu(-_FAINTEST / unit - brightest)])
        return torch.logsumexp(parts * unit, 0) / unit - 0.5, small


class Discriminator(Network):
    def __call__(self, maps, small, conditions, summary, decode=True):
        style = with_one(F.silu(self.dense("style", with_one(conditions))))

        def head(name, x):
            direction = self.dense(name, style)
            if self.layout == torch.channels_last:
                return (x.flatten(2).mT @ direction[:, 1:, None])[..., 0] + direction[:, :1]
            return (direction[:, None, 1:] @ x.flatten(2))[:, 0] + direction[:, :1]

        def halve(name, x, factor=2):
            kernel = self.w[name].unflatten(0, (factor, factor, -1)).permute(3, 2, 0, 1)
            return leaky(F.conv2d(x, self.arranged(kernel), self.w[f"{name}_bias"], factor))

        around = maps.roll(1, 2) + maps.roll(-1, 2) + maps.roll(1, 3) + maps.roll(-1, 3)
        x = torch.cat([maps, torch.asinh((maps - around / 4) / 0.1) / 2], 1)
        x, stages, means = leaky(self.conv("first", self.fold(x))), {}, []
        for depth, n in enumerate(doublings(8, self.size // 2)[::-1]):
            x = halve(f"down_{n}", x) if depth else x
            x = x + leaky(self.conv(f"conv_{n}", x))
            if depth > 1 or n == 8:
                x = self.excite(f"gate_{n}", x, means[max(depth - 2, 0)])
            stages[n] = x
            means.append(x.mean((2, 3)))
        coarse = halve("small_in", self.arranged(small), min(4, self.size // 16))
        coarse = coarse + leaky(self.conv("small_conv", coarse))
        while coarse.shape[2] > 8:
            coarse = halve(f"small_down_{coarse.shape[2] // 2}", coarse)

        features = torch.cat(means, 1)
        hidden = leaky(self.dense("whole_in", torch.cat([2 * features, summary / 2], 1)))
        whole = leaky(self.dense("whole", hidden) + self.dense("whole_style", style))
        guess = self.dense("guess", with_one(hidden + leaky(self.dense("guess_in", hidden))))
        logits = [head(f"head_{n}", x) for n, x in stages.items()]
        logits += [head("head_small", coarse), head("head_whole", per_map(whole))]

        def error(name, x, target):
            size = min(target.shape[2], 32)
            target = self.fold(F.avg_pool2d(target, target.shape[2] // size), size // 8)
            return F.mse_loss(self.dense(f"{name}_out", leaky(self.dense(name, x))), target)

        return logits, reconstruct(error, stages, coarse, maps, small) if decode else 0, features, guess


def reconstruct(error, stages, coarse, maps, small):
    half = small.shape[2]
    part = error("decode_part", stages[16][..., :8, :8], maps[..., :half, :half])
    return error("decode_large", stages[8], small) + error("decode_small", coarse, small) + part


class PaperNetwork(Network):
    def __init__(self, *args):
        super().__init__(*args)
        self.vectors = {name: w.new_ones(len(w)) for name, w in self.weights.items() if w.ndim == 4}
        self.frozen = {}

    def normalise_kernels(self, keep=True):
        self.w = dict(self.weights)
        for name, vector in self.vectors.items():
            matrix = as_rows(self.weights[name])
            with torch.no_grad():
                vector = F.normalize(matrix @ (vector @ matrix), dim=0)
            self.w[name] = self.weights[name] / (vector @ matrix).norm()
            if keep:
                self.vectors[name] = vector

    def plain(self, name, x, stride=1, pad=1):
        return F.conv2d(x, self.w[name], None, stride, pad if self.w[name].shape[-1] > 1 else 0)

    def doubled(self, name, x):
        return self.plain(name, F.interpolate(x, scale_factor=2.0))

    def normalise(self, name, x):
        name = f"{name}_norm"
        mean, variance = self.frozen.get(name, (None, None))
        return F.batch_norm(x, mean, variance, 1 + self.w[name], self.w[f"{name}_bias"], mean is None)

    def gate(self, name, x, source):
        hidden = F.silu(self.plain(f"{name}_in", F.adaptive_avg_pool2d(source, 4), pad=0))
        return x * torch.sigmoid(self.plain(f"{name}_out", hidden))


class PaperGenerator(PaperNetwork):
    def __init__(self, *args):
        super().__init__(*args)
        self.sizes = doublings(8, self.size)
        self.noise_shapes = [(256,), *((2, n, n, 1) for n in self.sizes[::2])]

    def __call__(self, noise, conditions, dex):
        latent, planes = (
            torch.cat([noise[0], conditions], 1),
            dict(zip(self.sizes[::2], noise[1:], strict=True)),
        )
        x = self.arranged(torch.einsum("bz,czij->bcij", latent, self.w["stem"]))
        stages = {4: F.glu(self.normalise("stem", x), 1)}
        for n in self.sizes:
            x = self.doubled(f"up_{n}", stages[n // 2])
            if n in planes:
                first, second = planes[n][..., 0].split(1, 1)
                x = F.glu(self.normalise(f"first_{n}", x + self.w[f"noise_{n}_0"] * first), 1)
                x = self.plain(f"conv_{n}", x) + self.w[f"noise_{n}_1"] * second
            x = F.glu(self.normalise(f"up_{n}", x), 1)
            stages[n] = self.gate(f"gate_{n}", x, stages[max(n // 16, 4)]) if n >= min(64, self.size) else x
        return self.plain("large", stages[self.size]), self.plain("small", stages[self.size // 2])


class PaperDiscriminator(PaperNetwork):
    def __call__(self, maps, small, conditions, summary, decode=True):
        plane = self.dense("plane", conditions).view(-1, 1, 64, 64)

        def conditioned(x):
            resized = F.interpolate(plane, x.shape[2:], mode="bilinear", antialias=x.shape[2] < 64)
            return self.arranged(torch.cat([x, resized], 1))

        def block(name, x, stride=1):
            return leaky(self.normalise(name, self.plain(name, x, stride)))

        stages = {self.size: leaky(self.plain("first", conditioned(maps)))}
        for n in doublings(8, self.size // 2)[::-1]:
            x = block(f"conv_{n}", block(f"down_{n}", stages[2 * n], 2))
            x = (x + block(f"direct_{n}", F.avg_pool2d(stages[2 * n], 2))) / 2
            stages[n] = self.gate(f"gate_{n}", x, stages[min(8 * n, self.size)]) if n <= 32 else x
        large = self.plain("head", block("head_in", stages[8]), pad=0)
        coarse = leaky(self.plain("small_first", conditioned(small), 2))
        for n in doublings(8, self.size // 8)[::-1]:
            coarse = block(f"small_{n}", coarse, 2)
        logits = torch.cat([large, self.plain("small_head", coarse, pad=0)], 1)

        def error(name, x, target):
            for n in doublings(16, self.size // 2):
                x = F.glu(self.normalise(f"{name}_{n}", self.doubled(f"{name}_{n}", x)), 1)
            return F.mse_loss(torch.tanh(self.plain(name, x)), target)

        return [logits], reconstruct(error, stages, coarse, maps, small) if decode else 0, None, conditions


class Soap(torch.optim.Optimizer):
    def __init__(self, weights, rate):
        super().__init__(weights, {})
        self.rate, self.count = rate, 0

    @staticmethod
    def rotate(x, bases, side):
        for axis in range(x.ndim):
            x = torch.tensordot(x, bases[axis], ([0], [side])) if axis in bases else x.movedim(0, -1)
        return x

    @torch.no_grad()
    def step(self):
        self.count += 1
        due = self.count % 20 == 0 or (self.count < 20 and self.count % 4 == 1)
        for weight in self.param_groups[0]["params"]:
            x, state = weight.grad.flatten(2) if weight.ndim > 2 else weight.grad, self.state[weight]
            if not state:
                axes = {i: n for i, n in enumerate(x.shape) if x.ndim > 1 and 1 < n <= 256}
                state["bases"] = {i: torch.eye(n, device=x.device) for i, n in axes.items()}
                state["grams"] = {i: x.new_zeros(n, n) for i, n in axes.items()}
                state["square"], state["trace"] = torch.zeros_like(x), torch.zeros_like(weight)
            rotated = self.rotate(x, state["bases"], 0)
            square = state["square"].mul_(0.98).addcmul_(rotated, rotated, value=0.02)
            scaled = rotated * torch.rsqrt(square / (1 - 0.98**self.count) + (1e-6 * square.mean() + 1e-20))
            update = self.rotate(scaled, state["bases"], 1).reshape(weight.shape)
            for axis, gram in state["grams"].items():
                rows = x.movedim(axis, 0).flatten(1)
                gram.addmm_(rows, rows.T, beta=0.98)
                if due:
                    state["bases"][axis] = torch.linalg.eigh(gram)[1]
            update = update.add(state["trace"].mul_(0.6).add_(update), alpha=0.6)
            weight.mul_(1 - 0.05 * self.rate).add_(update, alpha=-0.4 * self.rate)


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum for wide matrices, and Nesterov's Adam for the other weights."""

    def __init__(self, weights, rate):
        super().__init__(weights, {})
        self.rate, self.count = rate, 0

    @staticmethod
    def orthogonalise(matrix):
        tall = matrix.shape[0] > matrix.shape[1]
        x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-8)
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        return x.T if tall else x

    @torch.no_grad()
    def step(self):
        self.count += 1
        for weight in self.param_groups[0]["params"]:
            gradient, state = weight.grad, self.state[weight]
            if not state:
                state["mean"], state["square"] = torch.zeros_like(weight), torch.zeros_like(weight)
            update = state["mean"].lerp_(gradient, 0.5) * (0.5 / (1 - 0.5 ** (self.count + 1)))
            update.add_(gradient, alpha=0.5 / (1 - 0.5**self.count))
            if weight.ndim > 1 and min(len(weight), weight.numel() // len(weight)) >= 12:
                update = self.orthogonalise(update.flatten(1))
                rate = 2 * self.rate * 0.2 * math.sqrt(max(update.shape))
                weight.mul_(1 - 0.1 * self.rate).add_(update.reshape(weight.shape), alpha=-rate)
            else:
                square = state["square"].mul_(0.99).addcmul_(gradient, gradient, value=0.01)
                weight.addcdiv_(
                    update, (square / (1 - 0.99**self.count)).sqrt() + 1e-8, value=-0.4 * self.rate
                )


class Spectra:
    """Each map's excess of band power over the training trend, and its standardised summary."""

    def __init__(self, guides, size, dex, constant):
        self.unit, self.trend = constant(guides.unit), constant(guides.trend)
        self.centre, self.spread, self.dex = constant(guides.centre), constant(guides.spread), dex
        rows, columns = np.fft.fftfreq(size, 1 / size)[:, None], np.arange(size // 2 + 1)
        counted = ~((2 * columns % size == 0) & (np.arange(size)[:, None] > size // 2)).ravel()
        bins = np.hypot(rows, columns).astype(int).ravel()
        self.bins = constant(np.where(counted, bins, 0)).long()
        bands = _bands(size) / np.bincount(bins, counted)[1:, None] * 25.0**2 / size**4
        self.bands = constant(np.pad(bands, ((1, 0), (0, 0))))
        self.first, self.second = (index.tolist() for index in np.triu_indices(len(dex)))
        self.autos, self.crosses = (
            np.flatnonzero(test(self.first, self.second)).tolist() for test in (np.equal, np.not_equal)
        )

    def __call__(self, maps, conditions):
        logs = (maps * per_map(math.log(10) * self.dex)).flatten(2)
        total = torch.logsumexp(logs, 2, keepdim=True)
        linear = (torch.exp(logs - total) * logs.shape[2]).view(maps.shape)
        modes = torch.fft.rfft2(torch.stack([maps, linear], 1)).flatten(3)
        real, imag = modes.real.contiguous().unbind(2), modes.imag.contiguous().unbind(2)
        pairs = zip(self.first, self.second, strict=True)
        products = torch.stack([real[i] * real[j] + imag[i] * imag[j] for i, j in pairs], 2)
        binned = products.new_zeros(*products.shape[:3], len(self.bands))
        power = binned.scatter_add(3, self.bins.expand_as(products), products) @ self.bands
        autos = power[:, :, self.autos] + 1e-10
        correlations = power / (autos[:, :, self.first].sqrt() * autos[:, :, self.second].sqrt())
        parts = autos.log(), correlations[:, :, self.crosses], maps.mean((2, 3)), total
        summary = torch.cat([part.flatten(1) for part in parts], 1)
        excess = (power / self.unit).flatten(1) - with_one(conditions) @ self.trend
        return excess, (summary - self.centre) / self.spread


def hinge(logits, sign):
    losses = [F.relu(1 - sign * x).mean() for x in logits]
    if len(losses) == 1:
        return losses[0]
    return sum(losses[:-2]) / (len(losses) - 2) + 0.3 * losses[-2] + 0.1 * losses[-1]


def augment(maps):
    """A random roll and orientation for each of the (batch, size, size, fields) maps."""
    turned = []
    for x in maps:
        x = x.roll(torch.randint(len(x), (2,)).tolist(), (0, 1))
        down, across, transpose = torch.randint(2, (3,)).tolist()
        x = x.flip([0] * down + [1] * across) if down or across else x
        turned.append(x.transpose(0, 1) if transpose else x)
    return torch.stack(turned)


class Sampler:
    """From a generator's variables, scaling and conditions, as a ``gan.Model`` holds them."""

    def __init__(self, variables, scaling, conditions, game, device, layout):
        network = PaperGenerator if game.paper else Generator
        self.generator = network(variables["params"], game.size, device, layout)
        constant = self.generator.constant
        self.generator.frozen = {name: constant(x) for name, x in variables.get("frozen", {}).items()}
        self.floor, self.mean, self.dex = map(constant, (scaling.floor, scaling.mean, scaling.std))
        self.centre, self.spread = constant(conditions.centre), constant(conditions.spread)
        self.logged = constant(conditions.logged).bool()

    def standardise(self, params):
        return (torch.where(self.logged, params.log(), params) - self.centre) / self.spread

    def generate(self, conditions, noise):
        shapes, device = self.generator.noise_shapes, conditions.device
        noise = noise or [torch.randn(len(conditions), *shape, device=device) for shape in shapes]
        return self.generator(noise, conditions, self.dex)

    @torch.inference_mode()
    def sample(self, params, noise=None):
        scaled = self.generate(self.standardise(params), noise)[0]
        logs = torch.addcmul(per_map(self.mean), scaled, per_map(self.dex)).clamp_(max=38)
        return (
            torch.exp(logs * math.log(10))
            .masked_fill_(logs < per_map(self.floor + 0.5), 0)
            .permute(0, 2, 3, 1)
        )


class Trainer(Sampler):
    """From the arguments of ``train_step``, with fresh optimisers."""

    def __init__(self, state, context, rate, game, device, layout):
        variables = {"params": state.generator.weights}
        super().__init__(variables, context.scaling, context.conditions, game, device, layout)
        network, constant = PaperDiscriminator if game.paper else Discriminator, self.generator.constant
        self.discriminator = network(state.discriminator.weights, game.size, device, layout)
        weights = [list(network.weights.values()) for network in (self.generator, self.discriminator)]
        self.paper, self.count = game.paper, int(state.step)
        self.average = [w.detach().clone() for w in weights[0]]
        self.errors = {name: constant(x) for name, x in state.errors.items()}
        if game.paper:
            self.optimisers = [torch.optim.Adam(own, rate, (0.5, 0.999), fused=True) for own in weights]
            self.describe = lambda maps, conditions: (None, None)
        else:
            self.optimisers = Soap(weights[0], rate), Muon(weights[1], rate)
            self.describe = Spectra(context.guides, game.size, self.dex, constant)

    def guidance(self, features, guess, excess, summary, conditions):
        errors, terms = self.errors, with_one(conditions)
        spectra = terms @ (errors["recent"] + 8 * errors["lasting"]) * excess
        features = (
            terms @ (errors["features"] / (errors["variance"] + 0.1 * errors["variance"].mean())) * features
        )
        bias, unit = (terms @ errors["bias"] * guess).mean(0), errors["real_guess"] + 0.005
        guess = (guess - conditions).square().mean(0) / unit * (4 * errors["guess"] / unit).clamp(0, 1)
        spread = (errors["spread"] * summary.square()).mean()
        return 48 * spectra.mean() + 10 * spread + 3 * features.mean() + (15 * bias + 0.1 * guess).sum()

    @torch.no_grad()
    def track(self, real, fake, excess, spread, conditions):
        terms = with_one(conditions).T / len(conditions)
        power = (terms @ excess).clamp(-2, 2)
        latest = {
            "recent": power,
            "lasting": power,
            "features": terms @ (fake[2] - real[2]),
            "spread": spread.mean(0).clamp(-2, 2),
            "bias": terms @ (fake[3] - real[3]),
            "real_guess": (real[3] - conditions).square().mean(0),
            "mean": real[2].mean(0),
            "variance": (real[2] - self.errors["mean"]).square().mean(0),
            "guess": ((fake[3] - conditions).square() - (real[3] - conditions).square()).mean(0),
        }
        for name, error in self.errors.items():
            error.lerp_(latest[name], 0.003 if name in ("lasting", "spread") else 0.05)

    def step(self, maps, params, noise=None):
        """One step on augmented linear (batch, size, size, fields) maps."""
        generator, discriminator, conditions = self.generator, self.discriminator, self.standardise(params)
        maps = maps.permute(0, 3, 1, 2).contiguous().clamp(min=per_map(10**self.floor))
        maps = (maps.log10() - per_map(self.mean)) / per_map(self.dex)
        generator.normalise_kernels()
        large, small = self.generate(conditions, noise)
        excess, summary = self.describe(large, conditions)

        discriminator.normalise_kernels()
        real_summary = self.describe(maps, conditions)[1]
        real = discriminator(maps, F.avg_pool2d(maps, 2), conditions, real_summary)
        fixed = None if self.paper else summary.detach()
        fake = discriminator(large.detach(), small.detach(), conditions, fixed, decode=False)
        loss = hinge(real[0], 1) + hinge(fake[0], -1)
        self.optimisers[1].zero_grad()
        (loss + real[1] + 3 * F.mse_loss(real[3], conditions)).backward()
        self.optimisers[1].step()

        for weight in discriminator.weights.values():
            weight.requires_grad_(False)
        discriminator.normalise_kernels(keep=False)
        logits, _, features, guess = discriminator(large, small, conditions, summary, decode=False)
        adversarial = -logits[0].mean() if self.paper else hinge(logits, 1)
        self.optimisers[0].zero_grad()
        eased = min(self.count / _EASING_STEPS, 1)
        guidance = 0 if self.paper else eased * self.guidance(features, guess, excess, summary, conditions)
        (adversarial + guidance).backward()
        self.optimisers[0].step()
        for weight in discriminator.weights.values():
            weight.requires_grad_(True)

        with torch.no_grad():
            share = max(0.001 if self.paper else 0.005, 8 / (self.count + 8))
            torch._foreach_lerp_(self.average, list(generator.weights.values()), share)
        if not self.paper:
            self.track(real, fake, eased * excess, eased * (fixed**2 - real_summary**2), conditions)
        self.count += 1
        losses = {"generator_loss": adversarial, "discriminator_loss": loss, "reconstruction_loss": real[1]}
        return {name: value.detach() for name, value in losses.items()}
