"""The user's inputs, as batches."""
