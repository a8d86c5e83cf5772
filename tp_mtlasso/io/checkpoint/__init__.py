"""This package saves a slim model, and rebuilds it from a dense one."""
