"""A program written against a release keeps working, so the public signatures are pinned.

``python -m tests.test_public_api`` writes the list anew. Check that its diff only adds.
"""

import inspect
from pathlib import Path

import pytest

import distrag as dr

PINNED = Path(__file__).with_name("fixtures") / "public-api.txt"

# Users get the other classes' objects from distrag, and never make one.
MADE_BY_USERS = {"ArrayOfRagged", "Batches", "CSR", "Ragged", "RaggedShape", "Store"}
MADE_BY_USERS |= {"FixedRange", "KaldiCodec"}


def signature(function):
    own = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in own.parameters.values()]
    return own.replace(parameters=bare, return_annotation=own.empty)


def members(name, value):
    is_ours = getattr(value, "__module__", "").startswith("distrag")
    yield f"{name}{signature(value) if is_ours and inspect.isroutine(value) else ''}"
    if inspect.isclass(value):
        constructor = "__init__" if value.__name__ in MADE_BY_USERS else None
        for base in (base for base in value.__mro__ if base.__module__.startswith("distrag")):
            for own in {*vars(base), *inspect.get_annotations(base)}:
                if own == constructor or not own.startswith("_"):
                    member = getattr(value, own, None)
                    is_method = inspect.isfunction(member) or inspect.ismethod(member)
                    yield f"{name}.{own}{signature(member) if is_method else ''}"


def public_api():
    modules = dr, dr.dtw, dr.torch
    found = (members(f"{m.__name__}.{n}", getattr(m, n)) for m in modules for n in m.__all__)
    return sorted({line for lines in found for line in lines})


def test_the_public_signatures_are_as_pinned():
    pytest.importorskip("torch")
    assert public_api() == PINNED.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n", encoding="utf-8")
