"""From a target to widths."""
