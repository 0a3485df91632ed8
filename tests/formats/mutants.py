"""Read many damaged copies of a file."""

import tracemalloc
from pathlib import Path

import dask


def read_mutants(read, name, contents, errors=ValueError, max_bytes=None):
    """Save each content as `name` in a folder of its own, read it, and return the errors' text.

    With `max_bytes`, assert that the reads never allocate that much at once.
    """
    # All are written first, since a reader waits out the clock tick of a file that is brand new.
    paths = []
    for number, content in enumerate(contents):
        (path := Path(str(number), name)).parent.mkdir()
        path.write_bytes(content)
        paths.append(path)
    messages = []
    if max_bytes:
        tracemalloc.start()
    try:
        with dask.config.set(scheduler="sync"):
            for path in paths:
                try:
                    read(path).compute()
                except errors as error:
                    messages.append(str(error))
        assert not max_bytes or tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()
    return messages
