import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.special
import scipy.stats

import gan
from gan.maps import gravity
from gan.maps.projection import project_mesh


def test_the_linear_spectrum_has_the_sigma_8_asked_for():
    k = np.linspace(1e-4, 20, 100_000)
    window = 3 * scipy.special.spherical_jn(1, 8 * k) / (8 * k)
    variance = scipy.integrate.simpson(k**2 * window**2 * np.asarray(gravity.linear_power(k, 0.2, 0.7)), x=k)
    assert np.sqrt(variance / (2 * np.pi**2)) == pytest.approx(0.7, rel=2e-3)


def test_a_plane_wave_follows_the_exact_zeldovich_solution():
    q, k = np.indices((32,) * 3).reshape(3, -1), 2 * np.pi / 32
    positions = jax.jit(gravity.evolve)((0.6 * np.cos(k * q[1])).reshape((32,) * 3).astype(np.float32))
    np.testing.assert_allclose(positions[1], q[1] - 0.6 / k * np.sin(k * q[1]), atol=0.15)
    np.testing.assert_allclose(positions[::2], q[::2], atol=1e-3)


def test_deposit_wraps_and_conserves_mass():
    counts = gravity.deposit(jax.numpy.array([[-0.25], [8.0], [3.5]]), 4)
    np.testing.assert_allclose(counts[[3, 3, 0, 0], 0, [3, 0, 3, 0]], [0.125, 0.125, 0.375, 0.375])
    assert counts.sum() == 1


def test_the_default_parameters_are_a_latin_hypercube(mock):
    table = mock.params[::15]
    low, high = (
        np.array([0.1, 0.6, *np.log([0.25, 0.25, 0.5, 0.5])]),
        np.array([0.5, 1, *np.log([4, 4, 2, 2])]),
    )
    unit = (np.hstack([table[:, :2], np.log(table[:, 2:])]) - low) / (high - low)
    np.testing.assert_array_equal(np.sort(np.floor(200 * unit), axis=0), np.tile(np.arange(200)[:, None], 6))


def test_each_view_of_a_box_holds_the_cosmic_gas_mass(mock):
    values = mock[:]
    assert mock.mock and values.min() > 0
    views = values.reshape(200, 3, -1, 3).mean(2, dtype=float)
    np.testing.assert_allclose(views[:, 1:, :2], views[:, [0, 0], :2], rtol=1e-4)
    np.testing.assert_allclose(views[..., 0], 0.049 * 2.775e11 * 5, rtol=0.2)


def test_each_parameter_moves_the_maps_the_expected_way():
    def logs(**changes):
        params = dict(zip(gan.PARAMETERS, gan.FIDUCIAL, strict=True)) | changes
        return np.log10(gan.mock_maps(jax.random.key(0), 3, 32, params=list(params.values()))[:])

    fiducial = logs()
    assert (logs(Omega_m=0.4)[..., 1] > 8).mean() > 1.1 * (fiducial[..., 1] > 8).mean()
    assert logs(sigma_8=1.0)[..., 0].std() > 1.05 * fiducial[..., 0].std()
    assert (10 ** logs(A_SN1=4)[..., 1]).mean() < 0.8 * (10 ** fiducial[..., 1]).mean()
    assert (10 ** logs(A_SN2=2)[..., 1]).mean() > 1.1 * (10 ** fiducial[..., 1]).mean()
    assert logs(A_AGN1=4)[..., 2].mean() > fiducial[..., 2].mean() + 0.1
    assert logs(A_AGN2=2)[..., 2].mean() > fiducial[..., 2].mean() + 0.1


def test_streamed_files_equal_the_maps_in_memory_and_say_mock(tmp_path):
    streamed = gan.mock_maps(jax.random.key(5), 4, 32, folder=tmp_path)
    held = gan.mock_maps(jax.random.key(5), 4, 32)
    np.testing.assert_array_equal(np.load(tmp_path / "Maps_HI_Mock_LH_z=0.00.npy"), held[:][..., 1])
    np.testing.assert_array_equal(streamed.params, held.params)
    assert gan.load_maps(tmp_path).mock


def test_an_odd_size_in_double_precision():
    with jax.enable_x64(True):
        values = gan.mock_maps(jax.random.key(0), 1, 11)[:]
    assert values.shape == (15, 11, 11, 3) and values.min() > 0


def test_maps_larger_than_the_mesh_interpolate_periodically():
    def wave(size):
        return np.exp(np.cos(2 * np.pi * (np.arange(size) + 0.5) / size + 1))

    grid = np.broadcast_to(wave(32), (1, 32, 32, 32)).astype(np.float32)
    np.testing.assert_allclose(project_mesh(grid, 80)[0, 0], np.tile(wave(80), (80, 1)), rtol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": (0.3, 0.8)}, "columns"),
        ({"params": (0.3, 8.0, 1, 1, 1, 1)}, "sigma_8 from 0.6 to 1.0"),
        ({"params": [gan.FIDUCIAL] * 2, "simulations": 3}, "2 rows"),
        ({"size": 256}, "give folder="),
        ({"size": 10**5}, "size 4 to 2048"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        gan.mock_maps(jax.random.key(0), **options)


@pytest.fixture(scope="module")
def fiducial():
    return gan.mock_maps(jax.random.key(7), 20, 64, params=gan.FIDUCIAL)[:]


def test_voids_show_no_lattice(fiducial):
    """A stretched lattice would put far more small-scale power along the axes than along the diagonals."""
    void = np.minimum(np.log10(fiducial[..., 0]), 10.1)
    power = (np.abs(np.fft.fft2(void)) ** 2).mean(0)
    kx, ky = np.abs(np.meshgrid(*[np.fft.fftfreq(64, 1 / 64)] * 2))
    ring = (np.hypot(kx, ky) > 16) & (np.hypot(kx, ky) < 32)
    assert (
        0.67
        < power[ring & (np.minimum(kx, ky) < 3)].mean() / power[ring & (np.abs(kx - ky) < 4)].mean()
        < 1.5
    )


def test_the_fiducial_mock_resembles_the_real_map(fiducial, real_map):
    real = real_map.reshape(1, 64, 4, 64, 4, 3).mean((2, 4))
    ours, theirs = (np.log10(x).reshape(-1, 64 * 64, 3) for x in (fiducial, real))
    np.testing.assert_allclose(ours.std(1).mean(0), theirs[0].std(0), rtol=0.25)
    np.testing.assert_allclose(
        np.mean([np.corrcoef(one.T) for one in ours], 0), np.corrcoef(theirs[0].T), atol=0.15
    )
    skew, real_skew = scipy.stats.skew(ours, 1), scipy.stats.skew(theirs[0])
    assert (skew.min(0) < real_skew).all() and (real_skew < skew.max(0)).all()
    for transform in (np.log10, gan.overdensity):
        k, power = gan.power_spectra(transform(np.concatenate([real, fiducial])))
        autos = np.einsum("niik->nik", power)[..., (k > 1) & (k < np.pi * 64 / 25)]
        assert np.abs(np.log2(autos[1:].mean(0) / autos[0])).max() < 1
