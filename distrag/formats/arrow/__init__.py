"""Arrow and Awkward arrays in memory."""
