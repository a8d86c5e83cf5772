"""The searches that turn a user's target, such as a budget of MACs, into layer widths."""
