"""The order of the steps, the targets, and the report."""
