"""Programs whose types mypy checks. pytest does not collect them."""
