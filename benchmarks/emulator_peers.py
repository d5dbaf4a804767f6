"""What a user writes today to emulate profiles: one process for each bin, in tinygp or GPyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tinygp
from harness import timed

import cluster_infer as ci

STEPS = 100


def tables(suite):
    """Inputs of unit range, and the log10 profiles side by side."""
    inputs = np.column_stack([ci.to_unit(suite.prior, suite.theta), (suite.log_mass - 11) / 5])
    return inputs, np.log10(np.hstack([suite.profiles[name] for name in suite.layout.names]))


def standardised(logs):
    mean, std = np.nanmean(logs, axis=0), np.nanstd(logs, axis=0)
    return np.nan_to_num((logs - mean) / std), mean, std


def plain_tinygp(suite, bins):
    """Seconds for one bin's fit, compilation left out, and for its prediction at one point."""
    inputs, logs = tables(suite)
    optimizer = optax.adam(0.1)

    def process(params):
        kernel = tinygp.transforms.Linear(jnp.exp(-params["scales"]), tinygp.kernels.ExpSquared())
        return tinygp.GaussianProcess(
            jnp.exp(params["amplitude"]) * kernel, inputs, diag=jnp.exp(params["noise"])
        )

    @jax.jit
    def step(params, state, y):
        updates, state = optimizer.update(jax.grad(lambda p: -process(p).log_probability(y))(params), state)
        return optax.apply_updates(params, updates), state

    def fit(y, steps):
        params = {
            "scales": jnp.zeros(inputs.shape[1]),
            "amplitude": jnp.zeros((), float),
            "noise": jnp.zeros((), float),
        }
        state = optimizer.init(params)
        for _ in range(steps):
            params, state = step(params, state, y)
        return params

    with jax.enable_x64(True):
        targets = standardised(logs)[0].T[bins]
        jax.block_until_ready(fit(targets[0], 2))
        seconds, fits = zip(*(timed(fit, y, STEPS) for y in targets), strict=True)
        condition = jax.jit(
            lambda p, y, x: (lambda gp: (gp.loc, gp.covariance))(process(p).condition(y, x).gp)
        )
        mean_only = jax.jit(lambda p, y, x: process(p).predict(y, x))
        rates = []
        for function, points in ((condition, 1000), (mean_only, 30_000)):
            x = np.random.default_rng(0).random((points, inputs.shape[1]))
            rates.append(min(timed(function, fits[0], targets[0], x)[0] for _ in range(3)) / points)
    return float(np.mean(seconds)), *rates


def batched_gpytorch(suite, held, bins):
    """Seconds for each bin of a batched multi-output fit in float32, and its held-out predictions."""
    import gpytorch
    import torch

    inputs, logs = tables(suite)
    targets, mean, std = standardised(logs[:, bins])
    x, y, batch = (
        torch.tensor(inputs).float(),
        torch.tensor(targets.T.copy()).float(),
        torch.Size([len(bins)]),
    )

    class Batched(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch))
            self.constant = gpytorch.means.ConstantMean(batch_shape=batch)
            smooth = gpytorch.kernels.RBFKernel(ard_num_dims=x.shape[1], batch_shape=batch)
            smooth.lengthscale = 3.0  # From the default of 0.7, all points look unrelated in 29 dimensions.
            self.kernel = gpytorch.kernels.ScaleKernel(smooth, batch_shape=batch)

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.constant(x), self.kernel(x))

    model = Batched()
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

    def fit():
        for _ in range(STEPS // 2):  # The 50 steps of GPyTorch's tutorial.
            optimizer.zero_grad()
            (-likelihood(model(x), y).sum()).backward()
            optimizer.step()

    seconds = timed(fit)[0]
    with torch.no_grad():
        prediction = model.eval()(torch.tensor(tables(held)[0]).float()).mean.numpy().T
    return seconds / len(bins), prediction * std + mean
