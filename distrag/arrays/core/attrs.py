"""The read-only mapping behind ``row_attrs`` and ``col_attrs``, in memory and lazy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeAlias

from numpy.typing import NDArray

from distrag.kernels.host import read_only

Source: TypeAlias = NDArray[Any] | Callable[[], NDArray[Any]]
"""An attribute's values, or a function that loads them."""

if TYPE_CHECKING:  # which has dict inherit from Mapping, and so refuses this order of bases
    _Dict = object
else:
    _Dict = dict


class Attrs(Mapping[str, NDArray[Any]], _Dict):
    """Attribute names, each with a read-only array. A lazy one is loaded at its first lookup.

    It is a ``dict`` because pandas takes any other mapping for a list of its names. All its
    methods come from ``Mapping``, and so go through ``__getitem__``.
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
        # Without an iterator of its own, dict(attrs) and **attrs would bypass __getitem__.
        return iter(self.sources)

    def __len__(self) -> int:
        return len(self.sources)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        shown = {
            name: "<lazy>" if callable(own) else repr(own) for name, own in self.sources.items()
        }
        return f"{{{', '.join(f'{name!r}: {text}' for name, text in shown.items())}}}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.sources,)  # so that a token does not depend on what has been read

    def _refuse_change(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self._label} is read-only. with_{self._label}(name=values) returns a copy that has "
            "the attribute, and name=None one that lacks it."
        )

    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change
