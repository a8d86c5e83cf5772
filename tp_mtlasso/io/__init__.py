"""Reading models and data from disk, and writing models to it."""
