"""The lazy collections that users hold, and the functions that create them."""
