"""Saving a slim model, and loading it into a dense one."""
