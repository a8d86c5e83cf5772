"""Residual blocks, which may go as a whole."""
