"""A small particle-mesh simulation of the matter in a periodic box, from Gaussian noise to z = 0."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

__all__ = ["deposit", "evolve", "linear_density", "linear_power"]

# The values that CAMELS holds fixed.
OMEGA_B, HUBBLE, SPECTRAL_INDEX = 0.049, 0.6711, 0.9624
_CMB = 2.7255 / 2.7
_CORNERS = tuple(itertools.product((0, 1), repeat=3))


def _unnormalised_power(k: jax.Array, omega_m: ArrayLike) -> jax.Array:
    """Eisenstein & Hu 1998, equations 26 and 28 to 31: baryon suppression without wiggles."""
    matter, share = omega_m * HUBBLE**2, OMEGA_B / omega_m
    horizon = 44.5 * jnp.log(9.83 / matter) / jnp.sqrt(1 + 10 * (OMEGA_B * HUBBLE**2) ** 0.75)
    alpha = 1 - 0.328 * jnp.log(431 * matter) * share + 0.38 * jnp.log(22.3 * matter) * share**2
    shape = omega_m * HUBBLE * (alpha + (1 - alpha) / (1 + (0.43 * k * HUBBLE * horizon) ** 4))
    q = k * _CMB**2 / shape
    log = jnp.log(2 * jnp.e + 1.8 * q)
    return k**SPECTRAL_INDEX * (log / (log + (14.2 + 731 / (1 + 62.5 * q)) * q**2)) ** 2


def linear_power(k: ArrayLike, omega_m: ArrayLike, sigma_8: ArrayLike) -> jax.Array:
    """The linear matter spectrum at z = 0 in (Mpc/h)³, at ``k`` in h/Mpc."""
    grid = np.geomspace(1e-3, 30, 512)
    window = 3 * (np.sin(8 * grid) - 8 * grid * np.cos(8 * grid)) / (8 * grid) ** 3
    weights = grid**3 * window**2 * np.log(grid[1] / grid[0]) / (2 * np.pi**2)
    variance = jnp.sum(weights * _unnormalised_power(jnp.asarray(grid), omega_m))
    return sigma_8**2 / variance * _unnormalised_power(jnp.asarray(k), omega_m)


def _wavevectors(mesh: int) -> list[jax.Array]:
    """Radians per cell along each axis of a real FFT."""
    full, half = 2 * jnp.pi * jnp.fft.fftfreq(mesh), 2 * jnp.pi * jnp.fft.rfftfreq(mesh)
    return jnp.meshgrid(full, full, half, indexing="ij", sparse=True)


def linear_density(
    key: jax.Array, omega_m: ArrayLike, sigma_8: ArrayLike, mesh: int, box_size: float
) -> jax.Array:
    """A Gaussian ``(mesh, mesh, mesh)`` density contrast, extrapolated linearly to z = 0."""
    kx, ky, kz = _wavevectors(mesh)
    power = linear_power(jnp.sqrt(kx**2 + ky**2 + kz**2) * mesh / box_size, omega_m, sigma_8)
    noise = jnp.fft.rfftn(jax.random.normal(key, (mesh,) * 3, jnp.float32))
    return jnp.fft.irfftn(noise * jnp.sqrt(power * (mesh / box_size) ** 3), (mesh,) * 3)


def _cloud_in_cell(positions: jax.Array, mesh: int) -> list[tuple[jax.Array, jax.Array]]:
    """Each corner's flat index and weight, on a mesh padded by one cell at the far end of each axis."""
    cell = jnp.floor(positions)
    offset = positions - cell
    x, y, z = (cell - mesh * jnp.floor((cell + 0.5) / mesh)).astype(jnp.int32)
    index = (x * (mesh + 1) + y) * (mesh + 1) + z
    wx, wy, wz = ((1 - part, part) for part in offset)
    return [(index + (i * (mesh + 1) + j) * (mesh + 1) + k, wx[i] * wy[j] * wz[k]) for i, j, k in _CORNERS]


def deposit(positions: jax.Array, mesh: int) -> jax.Array:
    """Particles per cell by cloud-in-cell assignment, from ``(3, particles)`` positions in cells."""
    counts = jnp.zeros((mesh + 1) ** 3, positions.dtype)
    for index, weight in _cloud_in_cell(positions, mesh):
        counts = counts.at[index].add(weight, mode="promise_in_bounds", wrap_negative_indices=False)
    counts = counts.reshape((mesh + 1,) * 3)
    counts = counts.at[0].add(counts[-1])[:-1]
    counts = counts.at[:, 0].add(counts[:, -1])[:, :-1]
    return counts.at[:, :, 0].add(counts[:, :, -1])[:, :, :-1]


def _interpolate(grid: jax.Array, positions: jax.Array) -> jax.Array:
    flat = jnp.pad(grid, (0, 1), mode="wrap").ravel()
    terms = (
        weight * flat.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for index, weight in _cloud_in_cell(positions, len(grid))
    )
    return functools.reduce(jnp.add, terms)


def _attraction(density: jax.Array) -> list[jax.Array]:
    """-∇φ with ∇²φ = density - mean, by central differences, in cells."""
    laplacian = sum(2 - 2 * jnp.cos(k) for k in _wavevectors(len(density)))
    green = jnp.where(laplacian > 0, 1 / jnp.maximum(laplacian, 1e-12), 0)
    well = jnp.fft.irfftn(jnp.fft.rfftn(density) * green, density.shape)
    return [(jnp.roll(well, -1, axis) - jnp.roll(well, 1, axis)) / 2 for axis in range(3)]


def evolve(contrast: jax.Array, steps: int = 4) -> jax.Array:
    """Move one particle per cell under gravity until the linear growth factor is 1.

    The growth factor is the time variable, which leaves the equations almost free of the cosmology. Each
    drift-kick-drift step is exact for the Zel'dovich approximation, so a few steps suffice.

    Args:
        contrast: ``(mesh, mesh, mesh)`` from :func:`linear_density`.
        steps: Evaluations of the force.

    Returns:
        ``(3, mesh³)`` positions in cells, not wrapped into the box.
    """
    mesh = len(contrast)
    velocities = jnp.stack(_attraction(contrast)).reshape(3, -1)
    positions = jnp.indices(contrast.shape, contrast.dtype).reshape(3, -1)

    def step(number: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        positions, velocities = state
        positions += velocities / (2 * steps)
        force = jnp.stack([_interpolate(part, positions) for part in _attraction(deposit(positions, mesh))])
        kept = (number / (number + 1)) ** 1.5
        velocities = kept * velocities + (1 - kept) * force * steps / (number + 0.5)
        return positions + velocities / (2 * steps), velocities

    return jax.lax.fori_loop(1, steps, step, (positions + velocities / steps, velocities))[0]
