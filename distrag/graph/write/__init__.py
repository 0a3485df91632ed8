"""Write a plan to a store, and guard that write against repeats and lost updates."""
