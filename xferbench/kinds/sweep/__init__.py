"""The sweep over block sizes, as a kind of run."""
