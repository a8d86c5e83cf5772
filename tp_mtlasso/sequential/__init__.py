"""Running a model one layer at a time."""
