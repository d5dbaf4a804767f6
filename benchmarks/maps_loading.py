"""One pass over CMD-sized files of noise (11.8 GB, in a temporary folder): time and memory. Linux only."""

import itertools
import re
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import gan


def own_memory():
    """Resident bytes that are not pages of a file."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(name, work):
    peak, start = own_memory(), time.perf_counter()
    thread = threading.Thread(target=work)
    thread.start()
    while thread.is_alive():
        peak = max(peak, own_memory())
        thread.join(0.01)
    print(
        f"{name}: {time.perf_counter() - start:.1f} s, peak {peak / 1e9:.2f} GB beyond the page cache",
        flush=True,
    )


def main():
    batch = np.random.default_rng(0).lognormal(size=(15, 256, 256, 3)).astype(np.float32)
    table = np.tile(gan.FIDUCIAL, (1000, 1))
    with tempfile.TemporaryDirectory() as folder:
        options = {"fields": ("Mgas", "HI", "B"), "size": 256, "suite": "MockNoise"}
        measure("write", lambda: gan.write_batches(folder, itertools.repeat(batch, 1000), table, **options))
        measure("open and check", lambda: gan.load_maps(folder))
        maps = gan.load_maps(folder)
        measure("read", lambda: sum(map(len, gan.iterate_maps(maps))))
        measure("read at 64²", lambda: sum(map(len, gan.iterate_maps(gan.select_maps(maps, size=64)))))
        measure("spectra", lambda: [np.asarray(gan.power_spectra(x)[1]) for x in gan.iterate_maps(maps)])


if __name__ == "__main__":
    main()
