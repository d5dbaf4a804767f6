"""What the training split says about its spectra, for the generator to match and the discriminator to see."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from gan.maps.dataset import Maps, iterate_maps
from gan.maps.scaling import Scaling, scale_maps
from gan.networks.parts import with_one
from gan.statistics.spectra import power_spectra, spectrum_bins

__all__ = ["Guides", "compare_spectra", "fit_guides"]

# A band of wavenumbers is about this share of its own wavenumber wide.
_BAND = 1 / 8
_TINY = 1e-10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Guides:
    """Training means of the two results of :func:`describe_maps`.

    Attributes:
        unit: Of each band power: the geometric mean of the two mean auto powers.
        trend: ``(1 + conditions, powers)`` a linear fit of the powers in that unit.
        centre: Of the summary; ``spread`` is its standard deviation.
    """

    unit: np.ndarray
    trend: np.ndarray
    centre: np.ndarray
    spread: np.ndarray


def _bands(size: int) -> np.ndarray:
    """``(bins, bands)`` weights that average a spectrum. The corners beyond Nyquist form two bands."""
    modes, edges = spectrum_bins(size)[1], [1]
    while edges[-1] <= size // 2:
        edges.append(min(edges[-1] + max(1, int(edges[-1] * _BAND)), size // 2 + 1))
    band = np.digitize(np.arange(len(modes)) + 1, [*edges[1:], 0.6 * size])
    weights = (band[:, None] == np.unique(band)[None]) * modes[:, None]
    return (weights / weights.sum(0)).astype(np.float32)


def _auto_scale(autos: jax.Array) -> jax.Array:
    first, second = np.triu_indices(autos.shape[-2])
    return jnp.sqrt(autos[..., first, :]) * jnp.sqrt(autos[..., second, :])


def describe_maps(scaled: jax.Array, dex: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """Differentiable statistics of ``(batch, size, size, fields)`` scaled maps whose units are ``dex``.

    Returns:
        ``(batch, 2, pairs, bands)`` auto and cross powers of the log and of the linear fields; and a flat
        summary of each map: log auto powers, correlation coefficients, and log and linear means.
    """
    batch, size, _, fields = scaled.shape
    planes = jnp.moveaxis(scaled, -1, 1)
    logs = planes * (jnp.log(np.float32(10)) * dex)[None, :, None, None]
    total = jax.nn.logsumexp(logs, (2, 3), keepdims=True)
    both = jnp.stack([planes, jnp.exp(logs - total) * size**2], 1)
    power = jnp.matmul(power_spectra(jnp.moveaxis(both, 2, -1))[1], _bands(size), precision="highest")
    first, second = np.triu_indices(fields)
    autos, power = power[:, :, np.arange(fields), np.arange(fields)] + _TINY, power[:, :, first, second]
    parts = jnp.log(autos), (power / _auto_scale(autos))[:, :, first != second], planes.mean((2, 3)), total
    return power, jnp.concatenate([part.reshape(batch, part.size // batch) for part in parts], 1)


@jax.jit
def _describe(scaling: Scaling, maps: jax.Array) -> tuple[jax.Array, jax.Array]:
    return describe_maps(scale_maps(scaling, maps), scaling.std)


def fit_guides(train: Maps, scaling: Scaling, conditions: np.ndarray) -> Guides:
    """One pass over the training maps, with their ``(maps, conditions)`` standardised conditions."""
    parts = [jax.device_get(_describe(scaling, batch)) for batch in iterate_maps(train)]
    power, summary = (np.concatenate(values, dtype=float) for values in zip(*parts, strict=True))
    first, second = np.triu_indices(len(train.fields))
    unit = np.asarray(_auto_scale(jnp.asarray(power.mean(0)[:, first == second] + _TINY)))
    design = np.column_stack([np.ones(len(train)), conditions])
    trend = np.linalg.lstsq(design, (power / unit).reshape(len(train), -1), rcond=1e-4)[0]
    return Guides(*(x.astype(np.float32) for x in (unit, trend, summary.mean(0), summary.std(0).clip(1e-2))))


def compare_spectra(
    guides: Guides, scaled: jax.Array, dex: np.ndarray, conditions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each map's relative excess of power over the training trend, and its standardised summary."""
    power, summary = describe_maps(scaled, dex)
    expected = jnp.matmul(with_one(conditions), guides.trend, precision="highest")
    excess = (power / guides.unit[None]).reshape(len(scaled), -1) - expected
    return excess, (summary - guides.centre[None]) / guides.spread[None]
