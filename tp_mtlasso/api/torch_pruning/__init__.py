"""The parts of Torch-Pruning's pruner interface that scripts written for it rely on."""
