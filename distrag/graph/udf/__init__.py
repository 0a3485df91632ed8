"""Hash user-defined functions, and check that they give the same rows on every run."""
