"""The point of `xferbench collective`."""

from xferbench.results.model import CollectivePoint

__all__ = ["CollectivePoint"]
