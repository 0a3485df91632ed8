"""`Attrs`, the read-only mapping that ``row_attrs`` and ``col_attrs`` return."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeAlias

from numpy.typing import NDArray

from distrag.kernels.host import read_only

Source: TypeAlias = NDArray[Any] | Callable[[], NDArray[Any]]
"""An attribute's values, or a function that loads them."""

# Type checkers treat dict as a subclass of Mapping, and would refuse the order of Attrs' bases.
if TYPE_CHECKING:
    _Dict = object
else:
    _Dict = dict


class Attrs(Mapping[str, NDArray[Any]], _Dict):
    """A mapping from attribute names to read-only NumPy arrays.

    Each source is an array, or a function that loads one. A function is called at the first lookup
    of its name, and the result is cached.

    The class inherits from ``dict`` only so that ``pandas.DataFrame(attrs)`` works: pandas treats
    any other mapping as a list of its keys. ``Mapping`` is the first base, so ``items``, ``values``
    and ``get`` all go through ``__getitem__``.
    """

    __slots__ = ("_loaded", "sources")

    _label: ClassVar[str] = "row_attrs"

    def __init__(self, sources: Mapping[str, Source]) -> None:
        _Dict.__init__(self, sources)  # type: ignore[call-arg]
        self.sources = sources
        self._loaded: dict[str, NDArray[Any]] = {}

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self.sources:
            raise KeyError(f"Expected one of the {self._label} {list(self)}, got {name!r}.")
        if name not in self._loaded:
            source = self.sources[name]
            self._loaded[name] = read_only(source() if callable(source) else source)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self.sources

    def __iter__(self) -> Iterator[str]:
        # If this were dict.__iter__, dict(attrs) and **attrs would bypass __getitem__.
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        shown = (f"{k!r}: {'<lazy>' if callable(v) else repr(v)}" for k, v in self.sources.items())
        return "{" + ", ".join(shown) + "}"

    def __reduce__(self) -> tuple[Any, ...]:
        # Leave out the cache, so that Dask's token does not depend on what has been loaded.
        return type(self), (self.sources,)

    def _refuse_change(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self._label} is read-only. with_{self._label}(name=values) returns a copy that has "
            "the attribute, and name=None a copy without it."
        )

    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change
