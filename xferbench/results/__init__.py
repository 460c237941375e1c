"""The result file: its types, and reading and writing it."""
