"""Torch-Pruning's dependency graph, turned into hidden layers that can be rescaled and cut."""
