"""`per_worker`, which makes a costly object, such as a model, once in each process."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from dask.utils import funcname

from distrag.graph.plans.operands import snapshot
from distrag.graph.runtime.tokens import files_in, token_of
from distrag.graph.udf.captured_variables import Watch
from distrag.graph.udf.function_tokens import fingerprint, is_open_for_reading

Made = TypeVar("Made")

_of_process: dict[str, Any] = {}
_of_thread = threading.local()
_locks: dict[str, threading.Lock] = {}


def per_worker(make: Callable[..., Made], /, *args: Any, **kwargs: Any) -> Callable[[], Made]:
    """Return a function that gives ``make(*args, **kwargs)``, which is made once in each process.

    Call the result inside a function for `from_map` or ``map_partitions``. Only the recipe travels
    to the workers, and all threads and later jobs of a worker share what it makes. An open file, or
    a reader that holds one, is made once for each thread. The recipe is known by the code of
    `make`, its arguments, and the size and time of any files that those name or hold.

    Examples
    --------
    >>> squares = per_worker(lambda count: [n * n for n in range(count)], 4)
    >>> squares(), squares() is squares()
    ([0, 1, 4, 9], True)
    """
    recipe = functools.partial(make, *snapshot(args), **snapshot(kwargs))
    files = files_in((args, kwargs))
    below = files_in([path for name in files for path in sorted(Path(name).rglob("*"))])
    return _Recipe(token_of(fingerprint(recipe), files, below), recipe, Watch(make, funcname(make)))


@dataclass(frozen=True, eq=False)
class _Recipe(Generic[Made]):
    token: str
    make: Callable[[], Made]
    watch: Watch

    def __call__(self) -> Made:
        own = vars(_of_thread)
        with _locks.setdefault(self.token, threading.Lock()):
            if self.token not in _of_process and self.token not in own:
                self.watch.require_unchanged()
                with self.watch.running():
                    made = self.make()
                (own if _has_file_position(made) else _of_process)[self.token] = made
        return (own if self.token in own else _of_process)[self.token]  # type: ignore[no-any-return]

    def __dask_tokenize__(self) -> str:
        return self.token


def _has_file_position(made: Any) -> bool:
    """Tell whether an object is an open file or holds one, whose position threads cannot share."""
    members = made.values() if isinstance(made, dict) else made if isinstance(made, tuple) else ()
    return any(map(is_open_for_reading, [made, *members, *getattr(made, "__dict__", {}).values()]))
