"""What Torch-Pruning knows of a model, as hidden layers that can be rescaled and cut."""
