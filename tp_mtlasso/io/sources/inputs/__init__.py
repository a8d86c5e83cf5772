"""One class for each kind of input that the command makes. `base.Inputs` is their interface."""
