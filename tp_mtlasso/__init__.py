"""One-shot structured pruning with the multi-task lasso: a plugin for Torch-Pruning."""
