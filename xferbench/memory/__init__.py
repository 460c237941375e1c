"""Regions: the memory that transfers read and write."""
