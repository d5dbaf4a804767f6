import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cluster_infer as ci

PRIOR = ci.make_prior({"slope": (-2.8, -1.8), "seed": (1e-5, 1e-3)}, log=["seed"])


def test_coordinates_of_a_known_point():
    np.testing.assert_allclose(ci.to_coordinate(PRIOR, [-2.3, 1e-4]), [-2.3, -4])
    np.testing.assert_allclose(ci.to_unit(PRIOR, [-2.55, 1e-4]), [0.25, 0.5])
    np.testing.assert_allclose(PRIOR.fiducial, [-2.3, 1e-4])


@given(st.lists(st.floats(0, 1), min_size=2, max_size=2))
def test_unit_cube_round_trip(unit):
    np.testing.assert_allclose(ci.to_unit(PRIOR, ci.from_unit(PRIOR, unit)), unit, atol=1e-12)


def test_gradient_through_a_negative_linear_parameter():
    gradient = jax.grad(lambda theta: ci.to_unit(PRIOR, theta).sum())(np.array([-2.3, 1e-4]))
    np.testing.assert_allclose(gradient, [1, 1 / (2e-4 * np.log(10))], rtol=1e-5)


def test_samples_are_log_uniform():
    theta = np.asarray(ci.sample_prior(jax.random.key(0), PRIOR, 4000))
    np.testing.assert_allclose(np.median(theta, axis=0), [-2.3, 1e-4], rtol=0.15)


@pytest.mark.parametrize(
    ("ranges", "log", "message"),
    [
        ({"a": (1, 1)}, (), "a needs a finite range"),
        ({"a": (0, 1)}, ["a"], "must be positive"),
        ({"a": (0, 1)}, ["b"], "not among the parameters"),
        ({}, (), "one or more"),
    ],
)
def test_bad_priors(ranges, log, message):
    with pytest.raises(ValueError, match=message):
        ci.make_prior(ranges, log=log)


def test_a_dict_of_parameters_is_refused_with_the_order():
    with pytest.raises(TypeError, match="order slope, seed"):
        ci.to_unit(PRIOR, {"slope": -2.3, "seed": 1e-4})
