import jax
import numpy as np
import pytest

import gan


@pytest.fixture(scope="session")
def mock():
    return gan.mock_maps(jax.random.key(0), 200, 32)


@pytest.fixture(scope="session")
def split(mock):
    return gan.split_maps(mock, test=0.15)


@pytest.fixture(scope="session")
def regressor(split):
    return gan.train_regressor(jax.random.key(1), split.train, split.validation, epochs=4, width=16)


@pytest.fixture(scope="session")
def real_map(real_data):
    """One real ``(256, 256, 3)`` map of Mgas, HI and B, in linear values."""
    return 10 ** np.moveaxis(np.load(real_data / "cmd" / "tng_cv_map0.npz")["log10_maps"], 0, -1)
