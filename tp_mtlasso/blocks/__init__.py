"""Residual blocks, which can be removed as a whole."""
