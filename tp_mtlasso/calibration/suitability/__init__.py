"""Whether the data is of the kind that the dense model was made for."""
