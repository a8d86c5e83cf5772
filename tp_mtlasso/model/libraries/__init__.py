"""Special handling of other libraries' models, one file for each. No such library is imported."""
