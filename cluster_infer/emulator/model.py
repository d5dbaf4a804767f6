"""The fitted emulator: arrays only, with one leading entry for each group of bins."""

from dataclasses import dataclass, field
from typing import Any

import jax

from cluster_infer.parameters import Prior
from cluster_infer.suites.suite import Layout

__all__ = ["Emulator", "Errors", "Groups", "Scatter", "check_emulator"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Groups:
    """The posterior mean. Groups with fewer bins than the widest are padded with zeros.

    Attributes:
        amplitude: ``(groups,)``, as is ``trend``; with ``rate`` and ``bend``, see ``ProfileKernel``.
        rate: ``(groups, inputs)``, as is ``bend``.
        weights: ``(groups, n, width)`` coefficients of the unit squared exponential.
        line: ``(groups, 2, width)`` offset and slope in mass.
    """

    amplitude: Any
    rate: Any
    bend: Any
    trend: Any
    weights: Any
    line: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Errors:
    """The posterior variance of each group's components, and how they add up to bins.

    Attributes:
        eigenvectors: ``(groups, n, n)``.
        gain: ``(groups, n, width)`` variance explained by each squared projection of the kernel's row.
        signal: ``(groups, width)`` prior variance, in units of the kernel.
        excess: ``(groups, width)`` variance from the uncertainty of the hyperparameters.
        mixing: ``(groups, width, width)`` from components to bins.
    """

    eigenvectors: Any
    gain: Any
    signal: Any
    excess: Any
    mixing: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Scatter:
    """The training haloes' departures from the typical halo, with the emulator's error removed.

    Attributes:
        log_mass: ``(n,)`` increasing.
        residuals: ``(n, bins)`` in that order, in dex.
        std: ``(n, bins)`` standard deviation of the residuals around each mass.
        coupling: ``(bins, bins)``; a row of unit normals times this has the correlations, across groups,
            of the components' errors.
    """

    log_mass: Any
    residuals: Any
    std: Any
    coupling: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Emulator:
    """A fitted emulator; a pytree. Use it through ``emulate``, ``predict`` and ``simulate``.

    Attributes:
        inputs: ``(n, parameters + 1)`` scaled training inputs.
        slots: ``(bins,)`` position of each bin among the flattened, padded groups.
        groups: The mean.
        errors: Its uncertainty (``Errors``); ``None`` under the paper recipe.
        scatter: The haloes around it (``Scatter``); likewise.
        layout: That of the training suite.
        extreme: Whether typical values lie beyond the range of float32.
    """

    inputs: Any
    slots: Any
    groups: Groups
    errors: Any
    scatter: Any
    layout: Layout = field(metadata={"static": True})
    extreme: bool = field(metadata={"static": True})

    @property
    def prior(self) -> Prior:
        """The parameter box."""
        return self.layout.prior

    @property
    def recipe(self) -> str:
        """``"default"`` or ``"paper"``."""
        return "paper" if self.errors is None else "default"

    def __repr__(self) -> str:
        size = f"{len(self.inputs)} haloes, {self.layout.bins} bins"
        return f"Emulator({self.recipe} recipe, {size}; {self.layout.source})"


def check_emulator(emulator: Emulator) -> None:
    """Raise for anything else, such as the suite in its place."""
    if not isinstance(emulator, Emulator):
        raise TypeError(f"expected an emulator from fit_emulator, got {type(emulator).__name__}")
