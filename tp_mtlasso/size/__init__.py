"""A model's MACs, parameters and activations, as functions of its widths."""
