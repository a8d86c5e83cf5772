"""Torch-Pruning's interfaces: the pruner, the criterion and the refit."""
