"""`per_worker`, which makes a costly object, such as a model, once in each process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from distrag.graph.runtime.tokens import files_in, token_of
from distrag.graph.udf.function_tokens import fingerprint

Made = TypeVar("Made")

_made: dict[str, Any] = {}
_locks: dict[str, threading.Lock] = {}


def per_worker(make: Callable[..., Made], /, *args: Any, **kwargs: Any) -> Callable[[], Made]:
    """Return a function that gives ``make(*args, **kwargs)``, which is made once in each process.

    Call the result inside a function for `from_map` or ``map_partitions``. Only the recipe travels
    to the workers, and all threads and later jobs of a worker share what it makes. The recipe is
    known by the code of `make`, its arguments, and the size and time of any file among those.

    Examples
    --------
    >>> squares = per_worker(lambda count: [n * n for n in range(count)], 4)
    >>> squares(), squares() is squares()
    ([0, 1, 4, 9], True)
    """
    token = token_of(fingerprint((make, args, kwargs)), files_in((args, kwargs)))
    return _Recipe(token, make, args, kwargs)


@dataclass(frozen=True, eq=False)
class _Recipe(Generic[Made]):
    token: str
    make: Callable[..., Made]
    args: tuple[Any, ...] = field(repr=False)
    kwargs: dict[str, Any] = field(repr=False)

    def __call__(self) -> Made:
        with _locks.setdefault(self.token, threading.Lock()):
            if self.token not in _made:
                _made[self.token] = self.make(*self.args, **self.kwargs)
        return _made[self.token]  # type: ignore[no-any-return]

    def __dask_tokenize__(self) -> str:
        return self.token
