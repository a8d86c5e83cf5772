"""What can be cut out of a model, and what each cut saves."""
