"""What is known of other libraries' classes: one file for each, and none is imported."""
