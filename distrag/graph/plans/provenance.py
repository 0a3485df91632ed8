"""What a lazy result is made from, which follows from its inputs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from distrag._version import __version__
from distrag.graph.runtime.tokens import token_of
from distrag.graph.udf.determinism import RunHistory


class Origin(NamedTuple):
    """A version of a store that rows are made from; or a file, whose version is 0."""

    store: str
    version: int
    is_pinned: bool
    """Whether it was asked for by its number, and not as the latest."""


@dataclass(frozen=True)
class Provenance:
    """Identifies a lazy result, and lists the stores and the users' functions behind it."""

    signature: str
    """A hash of the recipe. It is equal across processes, so a write can be resumed by it."""
    token: str
    """Names the tasks. Unlike the signature, it differs for each use of a user's function.

    Such a function may be random, or may read a file, so two uses must not share their results.
    """
    origins: frozenset[Origin]
    functions: frozenset[RunHistory]
    """An entry for each use of a user's function."""

    @classmethod
    def of(
        cls,
        identity: object,
        inputs: Iterable[Provenance] = (),
        *,
        origins: Iterable[Origin] = (),
        function: RunHistory | None = None,
    ) -> Provenance:
        """Describe a step. `identity` covers all that its result depends on, except `inputs`."""
        inputs = list(inputs)
        signature = _hashed(__version__, token_of(identity), *(own.signature for own in inputs))
        token = _hashed(signature, function.id if function else "", *(own.token for own in inputs))
        all_origins = frozenset(origins).union(*(own.origins for own in inputs))
        functions = frozenset(filter(None, [function])).union(*(own.functions for own in inputs))
        return cls(signature, token, all_origins, functions)

    def note_on(self, graph: Any) -> None:
        """Attach it to a graph's layers, which every Dask collection made from them shares."""
        for layer in graph.layers.values():
            layer.distrag_provenance = self


def provenances_in(graph: Mapping[Any, Any]) -> list[Provenance]:
    """Return what `Provenance.note_on` has attached to any of a Dask graph's layers."""
    layers = getattr(graph, "layers", {}).values()
    return [layer.distrag_provenance for layer in layers if hasattr(layer, "distrag_provenance")]


def _hashed(*words: str) -> str:
    return hashlib.blake2b(" ".join(words).encode(), digest_size=16).hexdigest()
