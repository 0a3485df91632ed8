"""Options and fixtures for the tests, the docstrings and the manual."""

import gc
import itertools
from pathlib import Path

import dask
import pytest
from dask.system import CPU_COUNT

from distrag.device import gpu_problem

DATA = Path(__file__).parent.parent / "shared" / "data"

_WAITING_FOLDERS = ("tests", "cluster"), ("tests", "torch")
_MAX_POOL_BYTES = 1 << 30
_folder_numbers = itertools.count()


def pytest_addoption(parser):
    """Add the options that turn skipped tests into failures, and those for GPU runs."""
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no usable GPU")
    parser.addoption("--require-data", action="store_true", help=f"fail if {DATA} is missing")
    parser.addoption("--require-s3", action="store_true", help="fail if SeaweedFS is missing")
    parser.addoption(
        "--no-pool", action="store_true", help="give each GPU array its own allocation"
    )
    parser.addoption(
        "--cuda-arch", help="compile for an older GPU, such as 75, and let the driver translate"
    )


def pytest_configure(config):
    """Apply the options."""
    if config.option.require_gpu and gpu_problem():
        raise pytest.UsageError(f"--require-gpu was given, but {gpu_problem()}")
    if config.option.require_data and not DATA.is_dir():
        raise pytest.UsageError(f"--require-data was given, but {DATA} is missing")
    if config.option.no_pool:
        import cupy

        cupy.cuda.set_allocator(None)
    if config.option.cuda_arch:
        from cupy.cuda import compiler

        compiler._get_arch, compiler._use_ptx = lambda: config.option.cuda_arch, True


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the modules and tests, which last for the whole run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)  # Small jobs make many objects, and few of them form cycles.
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Spread the files that start processes among the others, and keep them from the end.

    Their tests often wait. If they all ran at once, or last, cores would be idle.
    """
    files = list(dict.fromkeys(item.path for item in items))
    waiting = [path for path in files if path.parts[-3:-1] in _WAITING_FOLDERS]
    places = {path: place for place, path in enumerate(files)}
    places |= {path: number * len(files) / 2 / len(waiting) for number, path in enumerate(waiting)}
    items.sort(key=lambda item: (places[item.path], item.path))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Use a spare process, since many tests leave their core idle while they wait for a server."""
    return CPU_COUNT + 1


def pytest_runtest_setup(item):
    """Skip GPU tests where there is no GPU."""
    if item.get_closest_marker("gpu") and gpu_problem():
        pytest.skip("no usable GPU")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item):
    """Give a large test's memory back to the GPU, which all test processes share."""
    if item.get_closest_marker("gpu") and not gpu_problem():
        import cupy

        if (pool := cupy.get_default_memory_pool()).total_bytes() > _MAX_POOL_BYTES:
            gc.collect()
            pool.free_all_blocks()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def module_device(request):
    """Run a module's tests, and its costly fixtures, once on each device."""
    return request.param


@pytest.fixture
def device(module_device):
    """Run a test once on each device, with `distrag.device` set to it."""
    with dask.config.set({"distrag.device": module_device}):
        yield module_device


@pytest.fixture(autouse=True)
def tmp_path(tmp_path_factory, monkeypatch):
    """Run each test in an empty folder, and return that folder.

    This replaces pytest's fixture, which lists all earlier tests' folders to number the next.
    """
    folder = tmp_path_factory.getbasetemp() / f"test{next(_folder_numbers)}"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def real_data():
    """Return the folder of real data sets, which is no part of the repository."""
    if not DATA.is_dir():
        pytest.skip(f"{DATA} is missing")
    return DATA
