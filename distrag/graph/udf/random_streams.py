"""Give each partition its own stream from a random generator that a user's function holds.

Threads share such a generator. But each task on a cluster gets a copy of it, in the same state, so
every partition would get the same noise.
"""

from __future__ import annotations

import hashlib
import random
from typing import TypeAlias

import numpy as np

Generator: TypeAlias = np.random.Generator | np.random.RandomState | random.Random


def branch(generator: Generator, *position: int) -> None:
    """Reseed a generator from its next draw and `position`. A seeded program stays reproducible."""
    draw = generator.randbytes if isinstance(generator, random.Random) else generator.bytes
    digest = hashlib.sha256(draw(32) + repr(position).encode()).digest()
    words = np.frombuffer(digest, np.uint32)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(words).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(words)
    else:
        generator.seed(digest)
