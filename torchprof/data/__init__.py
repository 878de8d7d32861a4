"""Snapshots and rows, and the files that hold them."""
