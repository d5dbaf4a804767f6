"""Recipes that turn the mock's matter into gas, neutral hydrogen and magnetic field.

They are caricatures of the physics in IllustrisTNG, not predictions. The constants in :class:`Recipe` were
fitted to one real CMD map at the fiducial parameters; the trends with the parameters are set by hand.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

__all__ = ["Galaxies", "Recipe", "diffuse_fields", "draw_galaxies", "smooth_matter"]

_HALOES = 8192
# The abundance of small haloes above a mass M falls as M^-0.9.
_MASS_FUNCTION_SLOPE = 0.9


class Recipe(NamedTuple):
    """Constants at the fiducial parameters. Lengths are in Mpc/h and densities in units of the mean.

    A halo mass of 1 is the smallest that keeps its neutral hydrogen, about 1e10 Msun/h.
    """

    # Galaxies.
    halo_mass: float = 0.295
    merging: float = 0.0625
    environment_mass: float = 21.5
    hydrogen_mass: float = 8.89e8
    hydrogen_slope: float = 1.04
    stripping_density: float = 3.96
    galaxy_gas: float = 4.46e9
    galaxy_field: float = 1.31e-8
    galaxy_field_slope: float = 0.809
    saturation_mass: float = 461.0
    disc_radius: float = 0.0892
    wind_radius: float = 0.137
    # Bubbles.
    black_hole_density: float = 33.9
    bubble_energy: float = 83.1
    bubble_radius: float = 0.511
    bubble_edge: float = 3.14
    retaining_density: float = 14.8
    ejection_reach: float = 2.61
    ejection: float = 2.04
    # Diffuse gas.
    smooth_share: float = 0.00164
    cusp: float = 0.214
    core_density: float = 561.0
    cusp_density: float = 0.706
    forest: float = 1.19e6
    forest_slope: float = 1.97
    shock_density: float = 1.94
    bubble_heating: float = 119.0
    seed_field: float = 1.56e-13
    seed_slope: float = 1.56
    bubble_field: float = 9.12e-10
    bubble_field_slope: float = 0.452


class Galaxies(NamedTuple):
    """One entry per halo, along the last axis.

    Attributes:
        positions: ``(3, haloes)`` in Mpc/h.
        amounts: ``(3, haloes)``: gas and HI masses in Msun/h, and gas mass times field in Msun/h gauss.
        radii: ``(3, haloes)`` over which each amount is spread, in Mpc/h.
        energy: What the black hole puts into a bubble.
    """

    positions: jax.Array
    amounts: jax.Array
    radii: jax.Array
    energy: jax.Array


def _blur(grid: jax.Array, radius: ArrayLike, box_size: float) -> jax.Array:
    """Periodic Gaussian smoothing in real space; in Fourier space it would ring along the axes."""
    mesh = len(grid)
    steps = (np.subtract.outer(np.arange(mesh), np.arange(mesh)) + mesh // 2) % mesh - mesh // 2
    kernel = jax.nn.softmax(-0.5 * (jnp.asarray(steps * box_size / mesh, grid.dtype) / radius) ** 2)
    kernel = jnp.where(kernel > 1e-9, kernel, 0)
    for _ in range(3):
        grid = jnp.tensordot(grid, kernel, (0, 0), precision="highest")
    return grid


def _cells(positions: jax.Array, mesh: int, box_size: float) -> tuple[jax.Array, ...]:
    return tuple(jnp.floor(positions * mesh / box_size).astype(jnp.int32) % mesh)


def smooth_matter(counts: jax.Array) -> jax.Array:
    """Spread each cell's particles over about their own spacing, which hides the lattice they started on."""
    mesh = len(counts)
    crowding = _blur(counts, 1.0, mesh)
    sparse, very_sparse = 1 / (1 + (crowding / 1.5) ** 4), 1 / (1 + (crowding / 0.4) ** 4)
    return (
        counts * (1 - sparse)
        + _blur(counts * (sparse - very_sparse), 0.8, mesh)
        + _blur(counts * very_sparse, 1.6, mesh)
    )


def draw_galaxies(
    key: jax.Array,
    params: jax.Array,
    positions: jax.Array,
    density: jax.Array,
    box_size: float,
    recipe: Recipe,
) -> Galaxies:
    """Put haloes on random particles (``positions`` in Mpc/h), with more mass where there is more matter."""
    omega_m, _, sn_energy, agn_energy, sn_speed, _ = params
    matter = omega_m / 0.3
    key_host, key_rank, key_scatter = jax.random.split(key, 3)
    positions = positions[:, jax.random.randint(key_host, (_HALOES,), 0, positions.shape[1])]
    around = density[_cells(positions, len(density), box_size)]

    rank = jax.random.uniform(key_rank, (_HALOES,), jnp.float32, minval=1e-4)
    abundance = matter * (1 + around) ** -recipe.merging
    mass = recipe.halo_mass * (abundance / rank) ** (1 / _MASS_FUNCTION_SLOPE)
    mass /= 1 + mass / (recipe.environment_mass * matter * around + 1e-3)

    # Reionisation empties the smallest haloes, winds thin the next, and hot hosts strip their satellites.
    kept = jnp.exp(-(mass**-6)) / (1 + (matter * around / recipe.stripping_density) ** 2)
    kept *= 2 / (1 + (sn_energy / sn_speed) ** 0.5)
    cold = (
        kept
        * mass**recipe.hydrogen_slope
        * jnp.exp(0.4 * jax.random.normal(key_scatter, mass.shape, mass.dtype))
    )
    gas = recipe.galaxy_gas * kept * mass
    field = (
        recipe.galaxy_field
        * mass**recipe.galaxy_field_slope
        / (1 + mass / recipe.saturation_mass)
        / sn_energy
    )
    extent = jnp.cbrt(mass / (1 + mass / 4))
    disc, wind = recipe.disc_radius * extent, recipe.wind_radius * extent * sn_speed**0.5
    return Galaxies(
        positions=positions,
        amounts=jnp.stack([gas, recipe.hydrogen_mass * cold, gas * field]),
        radii=jnp.stack([wind, disc, wind]),
        energy=agn_energy / (1 + (recipe.black_hole_density / (matter * around + 1e-3)) ** 6),
    )


def diffuse_fields(
    key: jax.Array, params: jax.Array, density: jax.Array, galaxies: Galaxies, box_size: float, recipe: Recipe
) -> jax.Array:
    """The ``(3, mesh, mesh, mesh)`` gas outside galaxies, whose means through a slab make the maps.

    Returns:
        Gas density in units of its mean, HI in (Msun/h)/(Mpc/h)², and gas density times field in gauss.
    """
    matter, agn_speed, mesh = params[0] / 0.3, params[5], len(density)
    reach = recipe.bubble_radius * agn_speed**0.3
    lobes = galaxies.positions + reach * jax.random.normal(key, galaxies.positions.shape, density.dtype)
    sources = jnp.zeros_like(density).at[_cells(lobes, mesh, box_size)].add(galaxies.energy)
    pressure = recipe.bubble_energy * _blur(sources, reach, box_size) * (mesh / box_size) ** 3
    bubble = 1 / (1 + (pressure + 1e-6) ** -recipe.bubble_edge)

    # The mesh softens gravity: restore the cusps of haloes. Feedback lifts gas out of the shallower ones.
    deep = 1 / (1 + (recipe.retaining_density / (matter * density + 1e-6)) ** 2)
    gas = density * (1 + density / recipe.cusp_density) ** recipe.cusp / (1 + density / recipe.core_density)
    lifted = gas * (1 - jnp.exp(-recipe.ejection)) * bubble * (1 - deep)
    gas = gas - lifted + _blur(lifted, recipe.ejection_reach * reach, box_size)
    gas = (1 - recipe.smooth_share) * gas / gas.mean() + recipe.smooth_share

    # Photoionised gas is more neutral where it is denser, until shocks and bubbles heat it.
    log_gas = jnp.log(gas)
    heat = (1 + matter * gas / recipe.shock_density) * (1 + recipe.bubble_heating * bubble)
    hydrogen = recipe.forest * jnp.exp(recipe.forest_slope * log_gas) / heat
    field = recipe.seed_field * jnp.exp(recipe.seed_slope * log_gas)
    field += recipe.bubble_field * bubble * jnp.exp(recipe.bubble_field_slope * log_gas)
    return jnp.stack([gas, hydrogen, gas * field])
