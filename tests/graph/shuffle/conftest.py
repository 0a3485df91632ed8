from tests.graph.shuffle.frames import place  # noqa: F401
