"""Plans, which describe how each partition of a collection is computed."""
