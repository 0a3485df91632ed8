"""Tables in long format, which have one line for each observation."""
