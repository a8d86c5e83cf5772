"""Modes that step in between torch's operators and their kernels."""
