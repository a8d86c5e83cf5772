"""Theorem 1: rebalancing, and training with the variation norm."""
