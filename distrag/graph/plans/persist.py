"""Partitions that stay on the workers' devices, as values or as codes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distrag.arrays import Chunk, KaldiCodec, LossyCodec, Schema, join
from distrag.graph.plans.base import FromRecipes, Plan, Sizes, kaldi_codes
from distrag.graph.plans.blockwise import InPartition, on_device
from distrag.graph.plans.encode import encoded, keeps_codes
from distrag.graph.plans.provenance import Provenance
from distrag.graph.plans.read_store import Stored
from distrag.graph.plans.selection import AS_CODES, Selection
from distrag.graph.runtime import calls, config
from distrag.graph.runtime.calls import Call, External, Key
from distrag.graph.runtime.tokens import token_of
from distrag.store import Depth
from distrag.store.folders.base import random_id


@dataclass(frozen=True)
class PersistedLayout:
    """What it takes to find the rows again in partitions that Dask holds."""

    schema: Schema
    sizes: Sizes
    codecs: Sequence[LossyCodec | None]
    provenance: Provenance

    @classmethod
    def of_values(cls, plan: Plan) -> PersistedLayout:
        """Describe partitions that are held as they are."""
        return cls(plan.schema, plan.sizes, [None] * plan.npartitions, plan.provenance)

    def under(self, codec: LossyCodec) -> PersistedLayout:
        """Describe the same partitions, held as codes."""
        schema = codec._decoded_schema(self.schema)
        return replace(self, schema=schema, codecs=[codec] * len(self.codecs))


class Persisted(FromRecipes):
    """Partitions that Dask holds. Each task that needs one of codes decodes it for itself."""

    def __init__(
        self, residence: PersistedLayout, graph: Mapping[Any, Any], keys: Sequence[Key]
    ) -> None:
        self._held = [External(key, graph) for key in keys]
        self.lossy_codecs = residence.codecs
        frame = residence.schema.dense_shape
        recipes = [
            (calls.identity, held) if codec is None else (codec._decode, held, frame)
            for held, codec in zip(self._held, self.lossy_codecs, strict=True)
        ]
        # No function behind these partitions runs again.
        held = replace(residence.provenance, token=token_of(keys[0]), functions=frozenset())
        codecs = repr(list(dict.fromkeys(self.lossy_codecs)))
        super().__init__(
            "persisted", codecs, residence.schema, residence.sizes, recipes, inputs=[held]
        )
        self.has_codes = any(isinstance(codec, KaldiCodec) for codec in self.lossy_codecs)

    def _make_call(self, index: int, selection: Selection) -> Call:
        plain = selection._replace(as_codes=False)
        if not selection.as_codes:
            return super()._make_call(index, selection)
        if selection.depth is not Depth.VALUES:
            return self.call(index, plain)
        if isinstance(self.lossy_codecs[index], KaldiCodec):
            return self._step(index, selection, plain.of, self._held[index])
        return self.call(index, plain).then("codes", kaldi_codes)

    def undecoded(self, index: int) -> External:
        """Return a partition as it is held."""
        return self._held[index]


def on_devices(plan: Plan, codec: LossyCodec | None) -> tuple[list[Call], PersistedLayout]:
    """Return the calls whose results are to be held. With no codec, codes stay as they are."""
    residence, indices = PersistedLayout.of_values(plan), range(plan.npartitions)
    recipes: list[tuple[Any, ...]]
    if keeps_codes(plan, codec):
        residence = residence.under(KaldiCodec())
        recipes = [(_compact, plan.call(index, AS_CODES)) for index in indices]
    elif codec is not None:
        if not isinstance(codec, LossyCodec):
            raise ValueError(f"Expected KaldiCodec() or FixedRange(...) to persist, got {codec!r}.")
        residence = residence.under(codec)
        encode = functools.partial(encoded, codec=codec, where="a persisted partition")
        recipes = [
            (InPartition.of(plan, index, encode), on_device(plan.call(index))) for index in indices
        ]
    elif isinstance(plan, Stored | Persisted) and any(plan.lossy_codecs):
        residence = replace(residence, codecs=plan.lossy_codecs)
        recipes = [(_compact, plan.undecoded(index)) for index in indices]
    else:
        recipes = [(_compact, plan.call(index)) for index in indices]
    draw = random_id() if plan.provenance.functions else None  # each run may give other values
    token = token_of(plan.token, config.device(), repr(codec), draw)
    return [
        Call((plan.name, token, index), function, tuple(arguments))
        for index, (function, *arguments) in enumerate(recipes)
    ], residence


def _compact(chunk: Chunk) -> Chunk:
    chunk = chunk.to(config.device())
    # A view would hold on to more memory than Dask counts for it.
    is_view = getattr(chunk.values.base, "nbytes", 0) > 2 * chunk.values.nbytes
    return join([chunk]) if is_view else chunk
