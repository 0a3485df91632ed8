"""The steps on sparse chunks. Those that only pick or join rows are the ragged ones."""
