"""Drives the extension and hooks it into torch. Hands back snapshots."""
