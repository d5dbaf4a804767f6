"""What the benchmarks share: a header that names the machine, fresh processes, and verdicts."""

import json
import os
import platform
import resource
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import jax


def header(title, *packages):
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.processor())
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", *packages))
    print(f"# {title}\n{cpu}, {os.cpu_count()} cores; {jax.devices()[0].device_kind}; {versions}", flush=True)


def timed(function, *args, **kwargs):
    """Seconds until the result is ready, and the result."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **kwargs))
    return time.perf_counter() - start, result


def peak_gigabytes(who=resource.RUSAGE_SELF):
    return resource.getrusage(who).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def in_fresh_process(function, *args):
    """Call a function of the running script in a new interpreter, where nothing is compiled yet."""
    script = Path(sys.argv[0]).resolve()
    code = f"import json, {script.stem} as m; print(json.dumps(m.{function.__name__}(*{args!r})))"
    environment = os.environ | {"PYTHONPATH": str(script.parent)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def verdict(what, figure, met):
    print(f"{'met   ' if met else 'MISSED'}  {what}: {figure}", flush=True)


def listed(numbers, digits=2):
    return " ".join(f"{number:.{digits}f}" for number in numbers)
