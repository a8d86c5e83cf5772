"""The maths, on tensors. Nothing here knows what a Module is."""
