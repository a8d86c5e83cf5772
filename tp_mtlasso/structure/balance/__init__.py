"""Rescaling neurons to the least weight-decay cost (Theorem 1), and training with that cost."""
