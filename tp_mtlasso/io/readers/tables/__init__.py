"""Files of rows, whatever their format, and what their columns and cells mean."""
