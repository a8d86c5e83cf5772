"""How long a model takes, and would take at other widths."""
