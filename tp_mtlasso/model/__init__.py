"""Working with any model: calling it, comparing its outputs, and saving and restoring its state."""
