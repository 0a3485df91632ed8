"""The data structures that every operation works on, and the checks of users' input.

Start with `shape`, which defines items and row splits, and then read `chunk` and `schema`.
"""
