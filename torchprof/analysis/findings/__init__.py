"""Advice: each check is a pure function of a snapshot without its warm-up."""
