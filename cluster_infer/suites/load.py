"""Load a suite by name or from a path."""

import os
from pathlib import Path

from cluster_infer.common.storage import read_object
from cluster_infer.parameters import Prior
from cluster_infer.suites.grids import with_mass
from cluster_infer.suites.mock import mock_suite
from cluster_infer.suites.suite import Layout, Suite
from cluster_infer.suites.zoomgz import download_zoomgz, read_zoomgz

__all__ = ["load_suite"]


def load_suite(source: str | os.PathLike[str] = "zoomgz", *, mass: str | None = None) -> Suite:
    """Load a suite of simulated haloes.

    Args:
        source: ``"zoomgz"``, the CAMELS-zoomGZ profiles: read from the folder that ``CLUSTER_INFER_DATA``
            names, or else downloaded once (1.6 MB) into the user's cache. ``"mock"``, an analytic stand-in.
            Or the path of a folder of the published files, or of a saved suite.
        mass: ``"m200c"`` or ``"m500c"``, to choose the mass variable.
    """
    name, path = source.lower() if isinstance(source, str) else None, Path(source).expanduser()
    if name == "mock":
        suite = mock_suite()
    elif name == "zoomgz":
        folder = os.environ.get("CLUSTER_INFER_DATA")
        if folder and not Path(folder).expanduser().is_dir():
            raise FileNotFoundError(f"CLUSTER_INFER_DATA names {folder}, which is not a folder")
        suite = read_zoomgz(Path(folder).expanduser() if folder else download_zoomgz())
    elif path.is_dir():
        suite = read_zoomgz(path)
    elif path.exists():
        suite = read_object(path, (Suite, Layout, Prior))
    else:
        raise FileNotFoundError(f"the suite '{source}' is not 'zoomgz', 'mock', a folder or a saved suite")
    return suite if mass is None else with_mass(suite, mass)
