"""Saving and loading what `gan` fits."""

from os import PathLike
from typing import Any

from cluster_infer.common.storage import read_object, write_object
from gan.maps.scaling import Scaling
from gan.model import Conditions, Model
from gan.regression import Regressor

__all__ = ["load", "save"]

_CLASSES = (Model, Regressor, Scaling)


def save(path: str | PathLike[str], thing: Model | Regressor | Scaling) -> None:
    """Write one HDF5 file of plain arrays. An interrupted save leaves the previous file whole."""
    if not isinstance(thing, _CLASSES):
        kinds = " or ".join(cls.__name__ for cls in _CLASSES)
        raise TypeError(
            f"save takes a path and a {kinds}, got a {type(thing).__name__}; for maps use write_maps"
        )
    write_object(path, thing)


def load(path: str | PathLike[str]) -> Any:
    """Read what :func:`save` wrote."""
    return read_object(path, (*_CLASSES, Conditions))
