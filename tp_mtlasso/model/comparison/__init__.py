"""Measuring how far a slim model's outputs are from the dense model's."""
