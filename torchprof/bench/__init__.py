"""Times and profiles the grid of cases that a YAML file describes."""
