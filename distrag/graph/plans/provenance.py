"""Provenance: the identity of a lazy result, and the stores and user functions behind it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask.highlevelgraph import HighLevelGraph

from distrag._version import __version__
from distrag.graph.runtime.tokens import token_of
from distrag.graph.udf.determinism import RunHistory


class Origin(NamedTuple):
    """A version of a store that a result is read from. For a plain file, the version is 0."""

    store: str
    version: int
    is_pinned: bool
    """Whether the user asked for this version by its number, and not for the latest."""


@dataclass(frozen=True)
class Provenance:
    """What a lazy result is made from. `Provenance.of` derives it from that of the inputs."""

    signature: str
    """A hash of the whole recipe. It is equal across processes, so a write can resume by it."""
    token: str
    """The hash in the keys of tasks. Unlike the signature, it differs for each use of a user's
    function, since such a function may be random, and two uses must not share their results."""
    origins: frozenset[Origin]
    functions: frozenset[RunHistory]
    """An entry for each use of a user's function that must run to compute the result."""
    value_functions: frozenset[RunHistory]
    """Those `functions` whose values, and not only whose row lengths, the result depends on."""
    length_functions: frozenset[RunHistory]
    """Those `value_functions` whose values decide the result's row lengths, as in `unique`."""

    @classmethod
    def of(
        cls,
        identity: object,
        inputs: Iterable[Provenance] = (),
        *,
        origins: Iterable[Origin] = (),
        function: RunHistory | None = None,
        reads_values: bool = True,
        lengths_from: Iterable[Provenance] = (),
    ) -> Provenance:
        """Describe one operation on `inputs`. `identity` is everything else that it depends on.

        `origins` are the stores that it reads itself, and `function` is the user's function that it
        runs. `reads_values` is false if it looks at nothing but its inputs' row splits.
        `lengths_from` are the inputs whose values may decide the lengths of its result's rows.
        """
        inputs = list(inputs)
        signature = hashed(__version__, token_of(identity), *(p.signature for p in inputs))
        itself = frozenset([function] if function else [])
        length_functions = frozenset[RunHistory]().union(
            *(p.length_functions for p in inputs), *(p.value_functions for p in lengths_from)
        )
        return cls(
            signature,
            hashed(signature, function.id if function else "", *(p.token for p in inputs)),
            frozenset(origins).union(*(p.origins for p in inputs)),
            itself.union(*(p.functions for p in inputs)),
            itself.union(length_functions, *(p.value_functions for p in inputs if reads_values)),
            length_functions,
        )

    def persisted(self, token: str) -> Provenance:
        """Describe the same result once Dask holds it, after which no function runs again."""
        return Provenance(
            self.signature, token, self.origins, frozenset(), frozenset(), frozenset()
        )

    def require_repeatable(self) -> None:
        """Make it an error for a later job to get other values for this result."""
        for function in self.value_functions:
            function.values_must_repeat = True

    def attach(self, graph: HighLevelGraph) -> HighLevelGraph:
        """Mark a graph's layers, which all Dask collections derived from it share. Return it."""
        for layer in graph.layers.values():
            vars(layer)["distrag_provenance"] = self
        return graph


def provenances_in(graph: Mapping[Any, Any]) -> list[Provenance]:
    """Return what `Provenance.attach` has put on any of a Dask graph's layers."""
    layers = getattr(graph, "layers", {}).values()
    return [layer.distrag_provenance for layer in layers if hasattr(layer, "distrag_provenance")]


def hashed(*words: str) -> str:
    """Combine tokens into one, far faster than `token_of` does."""
    return hashlib.blake2b(" ".join(words).encode(), digest_size=16).hexdigest()
