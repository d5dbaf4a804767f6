"""Projection of a mock box into CMD's fifteen maps: five slabs along each of three axes."""

import jax
import jax.numpy as jnp
import numpy as np

from gan.maps.baryons import Galaxies

__all__ = ["SLABS", "project_galaxies", "project_mesh"]

SLABS = 5
# A galaxy's surface density falls by this many e-foldings from its centre to its edge.
_FALL = 6.0
_GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))


def _slab_weights(mesh: int) -> np.ndarray:
    """``(SLABS, mesh)``: each cell's share of each slab."""
    fine = np.arange(mesh * SLABS)
    return np.histogram2d(fine // mesh, fine // SLABS, (SLABS, mesh))[0] / mesh


def project_mesh(grids: jax.Array, size: int) -> jax.Array:
    """Slab means of positive ``(fields, mesh, mesh, mesh)`` grids, as ``(fields, 15, size, size)``."""
    mesh = grids.shape[1]
    weights = jnp.asarray(_slab_weights(mesh), grids.dtype)
    views = ("sx,fxyz->fsyz", "sy,fxyz->fsxz", "sz,fxyz->fsxy")
    maps = jnp.concatenate([jnp.einsum(view, weights, grids, precision="highest") for view in views], axis=1)
    if size == mesh:
        return maps
    centres = (np.arange(size) + 0.5) * mesh / size - 0.5
    cells = np.arange(mesh)
    linear = jnp.asarray([np.interp(centres, cells, row, period=mesh) for row in np.eye(mesh)], grids.dtype)
    return jnp.exp(jnp.einsum("fsab,ai,bj->fsij", jnp.log(maps), linear, linear, precision="highest"))


def project_galaxies(galaxies: Galaxies, size: int, box_size: float) -> jax.Array:
    """The ``(fields, 15, size, size)`` surface densities of the galaxies' amounts, per (Mpc/h)².

    Each galaxy is a spiral of weighted points, so it keeps its mass however small it is against a pixel.
    """
    points = int(np.clip(size**2 // 512, 8, 512))
    radius = np.sqrt((np.arange(points) + 0.5) / points)
    shares = jnp.asarray(np.exp(-_FALL * radius) / np.exp(-_FALL * radius).sum(), jnp.float32)
    # Turning each spiral by its own angle leaves no preferred direction.
    angle = _GOLDEN_ANGLE * np.arange(points), np.sqrt(2) * np.arange(galaxies.energy.size)
    spiral = jnp.asarray(radius * np.exp(1j * angle[0]), jnp.complex64)
    offsets = jnp.outer(jnp.asarray(np.exp(1j * angle[1]), jnp.complex64), spiral)

    def pixel(centre: jax.Array, offset: jax.Array) -> jax.Array:
        return jnp.floor((centre[:, None] + offset) * size / box_size).astype(jnp.int32) % size

    def paint(amounts: jax.Array, radii: jax.Array) -> jax.Array:
        canvas = jnp.zeros(3 * SLABS * size**2, amounts.dtype)
        for axis in range(3):
            slab = jnp.floor(galaxies.positions[axis] * SLABS / box_size).astype(jnp.int32) % SLABS
            rows, columns = (galaxies.positions[other] for other in range(3) if other != axis)
            index = (axis * SLABS + slab[:, None]) * size + pixel(rows, radii[:, None] * offsets.real)
            index = index * size + pixel(columns, radii[:, None] * offsets.imag)
            canvas = canvas.at[index.ravel()].add(jnp.outer(amounts, shares).ravel())
        return canvas.reshape(-1, size, size) * (size / box_size) ** 2

    return jnp.stack([paint(*pair) for pair in zip(galaxies.amounts, galaxies.radii, strict=True)])
