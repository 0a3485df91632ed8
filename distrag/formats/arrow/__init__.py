"""Conversions between distrag's in-memory rows and Arrow or Awkward arrays."""
