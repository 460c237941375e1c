"""Workloads: what runs on top of transfers."""
