"""Time distrag beside its peers, and check every result that is timed."""

import argparse

import dask

from benchmarks import cluster, dtw
from benchmarks.measure import HEADER, hardware
from distrag.device import resolve_device

SUITES = {
    "gpu": ("cuda", dtw.on_the_gpu),
    "cpu": ("cpu", dtw.on_one_core),
    "cluster": ("auto", cluster.knn_from_a_store),
    "workers": ("auto", cluster.two_workers),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"among {', '.join(SUITES)}")
    has_gpu = resolve_device("auto") == "cuda"
    names = parser.parse_args().suites or [name for name in SUITES if has_gpu or name != "gpu"]
    if unknown := set(names) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(unknown)}")
    print(hardware(has_gpu), HEADER, sep="\n\n")
    for name in names:
        device, suite = SUITES[name]
        with dask.config.set({"distrag.device": resolve_device(device)}):
            for row in suite():
                print(row, flush=True)
