"""This package finds the memory limit, and divides it among the parts of the work."""
