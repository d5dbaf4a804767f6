"""The Gaussian processes' posterior, for one chunk of rows."""

import jax
import jax.numpy as jnp

from cluster_infer.emulator.kernel import ProfileKernel, emulator_inputs
from cluster_infer.emulator.model import Emulator, Errors, Groups
from cluster_infer.parameters import from_unit, inside_prior, to_unit
from cluster_infer.suites.suite import MASS_RANGE

__all__ = [
    "bin_errors",
    "central_logs",
    "component_errors",
    "draw_error",
    "group_kernel",
    "groups_at_once",
    "mass_correlations",
]

_FEW_GROUPS = 8


def groups_at_once(emulator: Emulator) -> int:
    """A few groups are computed together, which keeps more cores busy; many take turns, to save memory."""
    groups = len(emulator.groups.weights)
    return groups if groups <= _FEW_GROUPS else 1


def _inputs(emulator: Emulator, theta: jax.Array, log_mass: jax.Array) -> jax.Array:
    """Scaled inputs of rows; NaN for a row outside the box."""
    valid = inside_prior(to_unit(emulator.prior, theta)).all(1)
    valid &= (log_mass >= MASS_RANGE[0]) & (log_mass <= MASS_RANGE[1])
    return emulator_inputs(emulator.prior, theta, log_mass) * jnp.where(valid, 1, jnp.nan)[:, None]


def group_kernel(group: Groups) -> ProfileKernel:
    """The kernel of one group."""
    return ProfileKernel(group.amplitude, group.rate, group.bend, group.trend)


def _to_bins(emulator: Emulator, padded: jax.Array) -> jax.Array:
    """``(groups, rows, width)`` to ``(rows, bins)``."""
    groups, rows, width = padded.shape
    return padded.transpose(1, 0, 2).reshape(rows, groups * width).at[:, emulator.slots].get(mode="clip")


def _to_groups(emulator: Emulator, bins: jax.Array) -> jax.Array:
    """``(rows, bins)`` to ``(groups, rows, width)``."""
    groups, width = emulator.errors.signal.shape
    padded = jnp.zeros((groups * width, len(bins)), bins.dtype).at[emulator.slots].set(bins.T)
    return padded.reshape(groups, width, len(bins)).transpose(0, 2, 1)


def central_logs(emulator: Emulator, theta: jax.Array, log_mass: jax.Array) -> jax.Array:
    """``(rows, bins)`` log10 of the typical profiles, for one chunk of rows."""
    inputs = _inputs(emulator, theta, log_mass)

    def mean(group: Groups) -> jax.Array:
        smooth = jnp.matmul(
            group_kernel(group).smooth(inputs, emulator.inputs), group.weights, precision="highest"
        )
        return smooth + group.line[:1] + inputs[:, -1:] * group.line[1:]

    return _to_bins(emulator, jax.lax.map(mean, emulator.groups, batch_size=groups_at_once(emulator)))


def component_errors(emulator: Emulator, theta: jax.Array, log_mass: jax.Array) -> jax.Array:
    """``(rows, bins)`` posterior standard deviations of the components, for one chunk of rows."""
    inputs = _inputs(emulator, theta, log_mass)

    def std(both: tuple[Groups, Errors]) -> jax.Array:
        kernel, errors = group_kernel(both[0]), both[1]
        projection = jnp.matmul(
            kernel.matrix(inputs, emulator.inputs), errors.eigenvectors, precision="highest"
        )
        prior = kernel(inputs)[:, None] * errors.signal[None, :]
        explained = jnp.matmul(projection**2, errors.gain, precision="highest")
        return jnp.sqrt(jnp.maximum(prior - explained, 0) + errors.excess[None, :] + 1e-30)

    return _to_bins(emulator, jax.lax.map(std, (emulator.groups, emulator.errors)))


@jax.jit
def mass_correlations(emulator: Emulator, log_masses: jax.Array) -> jax.Array:
    """``(bins, masses, masses)`` correlation of each component's error between masses, in mid-box."""
    middle = from_unit(emulator.prior, jnp.full((len(log_masses), len(emulator.prior.names)), 0.5))
    inputs = _inputs(emulator, middle, log_masses)

    def covariance(group: Groups, errors: Errors) -> jax.Array:
        projection = group_kernel(group).matrix(inputs, emulator.inputs) @ errors.eigenvectors
        prior = group_kernel(group).matrix(inputs, inputs)[..., None] * errors.signal[None, None]
        explained = jnp.einsum("an,bn,nc->abc", projection, projection, errors.gain)
        return (prior - explained + errors.excess[None, None] + 1e-30).reshape(len(inputs) ** 2, -1)

    with jax.default_matmul_precision("highest"):
        flat = _to_bins(emulator, jax.vmap(covariance)(emulator.groups, emulator.errors))
    matrices = flat.T.reshape(-1, len(inputs), len(inputs))
    std = jnp.sqrt(jnp.abs(jnp.diagonal(matrices, axis1=1, axis2=2)))
    return matrices / std[:, :, None] / std[:, None, :]


def _mix(emulator: Emulator, components: jax.Array, mixing: jax.Array) -> jax.Array:
    return _to_bins(emulator, jnp.matmul(_to_groups(emulator, components), mixing, precision="highest"))


def draw_error(normals: jax.Array, emulator: Emulator, std: jax.Array) -> jax.Array:
    """``(rows, bins)`` errors in dex, from the result of :func:`component_errors`.

    ``normals`` are unit normals that have been multiplied by the emulator's ``scatter.coupling``.
    """
    return _mix(emulator, std * normals, emulator.errors.mixing)


def bin_errors(emulator: Emulator, std: jax.Array) -> jax.Array:
    """``(rows, bins)`` standard deviations in dex, from the result of :func:`component_errors`."""
    return jnp.sqrt(_mix(emulator, std**2, emulator.errors.mixing**2) + jnp.finfo(std.dtype).tiny)
