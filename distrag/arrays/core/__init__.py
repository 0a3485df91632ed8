"""The data structures that every operation works on: chunks, shapes, schemas and attributes."""
