"""What a user trains today on emulated profiles: the paper's plain network in PyTorch, or sbi's NPE."""

import contextlib
import io
import tempfile
import time
import warnings

import numpy as np
import torch


def correlations(truth, mean):
    return np.array([np.corrcoef(a, b)[0, 1] for a, b in zip(truth.T, mean.T, strict=True)])


def plain_epochs(train, validation, test, epochs):
    """Train 2 x 256 units on (inputs, unit cube) pairs with fused AdamW.

    After each epoch, yield the seconds so far and the test r of the weights with the best validation loss.
    """
    torch.manual_seed(0)
    centre, scale, count = train[0].mean(0), train[0].std(0), train[1].shape[1]
    train, validation, test = (
        [torch.tensor(a, dtype=torch.float32) for a in ((x - centre) / scale, y - 0.5)]
        for x, y in (train, validation, test)
    )
    blocks = [
        layer
        for size in (len(centre), 256)
        for layer in (torch.nn.Linear(size, 256), torch.nn.LeakyReLU(0.2))
    ]
    model = torch.nn.Sequential(*blocks, torch.nn.Linear(256, 2 * count))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

    def loss(x, y):
        mean, std = model(x).split(count, dim=1)
        error = (y - mean) ** 2
        return error.mean(0).log().sum() + ((error - std**2) ** 2).mean(0).log().sum()

    seconds, best, r = 0, np.inf, None
    for _ in range(epochs):
        start = time.perf_counter()
        for rows in torch.randperm(len(train[0])).split(256)[:-1]:
            optimizer.zero_grad()
            loss(train[0][rows], train[1][rows]).backward()
            optimizer.step()
        with torch.no_grad():
            current = loss(*validation).item()
            seconds += time.perf_counter() - start
            if current < best:
                best, r = current, correlations(test[1].numpy(), model(test[0])[:, :count].numpy())
        yield seconds, r


def npe_rounds(train, test, cap):
    """Train sbi's default NPE for about `cap` seconds; every 20 epochs, yield the seconds and the test r."""
    from sbi.inference import NPE
    from sbi.utils import BoxUniform

    torch.manual_seed(0)
    x, theta, observed = (torch.tensor(a, dtype=torch.float32) for a in (*train, test[0][:1000]))
    with tempfile.TemporaryDirectory() as logs, contextlib.chdir(logs):
        inference = NPE(
            BoxUniform(torch.zeros(theta.shape[1]), torch.ones(theta.shape[1])), show_progress_bars=False
        )
        inference.append_simulations(theta, x)
        seconds, epochs = 0, 0
        while seconds < cap:
            start, epochs = time.perf_counter(), epochs + 20
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                flow = inference.train(max_num_epochs=epochs, resume_training=epochs > 20)
            seconds += time.perf_counter() - start
            with torch.no_grad():
                yield seconds, correlations(test[1][:1000], flow.sample((40,), observed).mean(0).numpy())
