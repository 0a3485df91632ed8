"""A user's program whose types mypy checks: methods and functions of ragged and sparse arrays."""

from typing import assert_type

import distrag as dr


def ragged_in_memory(r: dr.Ragged) -> None:
    assert_type(r.astype("float32"), dr.Ragged)
