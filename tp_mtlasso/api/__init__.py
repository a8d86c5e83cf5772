"""The interfaces to Torch-Pruning: the pruner, the importance criterion, `refit` and `recover`."""
