"""Checking whether the data is of the kind that the dense model was trained on."""
