"""Turns figures into text and files. Nothing here computes one."""
