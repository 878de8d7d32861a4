"""Pure functions from a snapshot to figures and conclusions."""
