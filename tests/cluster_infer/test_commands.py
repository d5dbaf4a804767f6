import os
import subprocess
import sys

import jax
import pytest

from cluster_infer.common.commands import running

FOLDER = "jax_compilation_cache_dir"
COMMAND = """
import jax
from cluster_infer.common.commands import running

events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
with running():
    print(jax.jit(lambda x: x + 1)(1), events.count("cache_misses"), events.count("cache_hits"))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLUSTER_INFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def setting():
    """Set one of JAX's options for a test, in which the user has no cache of their own."""
    before = {name: jax.config.values[name] for name in (FOLDER, "jax_enable_compilation_cache")}
    jax.config.update(FOLDER, None)
    yield jax.config.update
    for name, value in before.items():
        jax.config.update(name, value)


def test_a_repeated_command_compiles_nothing():
    plain = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    runs = [subprocess.check_output([sys.executable, "-c", COMMAND], env=plain, text=True) for _ in range(2)]
    assert [run.split() for run in runs] == [["2", "1", "0"], ["2", "0", "1"]]


def test_the_cache_is_on_only_inside_a_command(cache, setting):
    before = dict(jax.config.values)
    with running():
        assert jax.config.values[FOLDER] == str(cache / "compiled")
    assert jax.config.values == before


@pytest.mark.parametrize(("name", "value"), [(FOLDER, "mine"), ("jax_enable_compilation_cache", False)])
def test_a_users_setting_stands(name, value, cache, setting):
    setting(name, value)
    before = dict(jax.config.values)
    with running():
        assert jax.config.values == before
    assert not cache.exists()


def test_a_command_runs_without_a_folder_for_the_cache(cache, setting):
    cache.write_text("a file is in the way")
    with running():
        assert jax.config.values[FOLDER] is None
