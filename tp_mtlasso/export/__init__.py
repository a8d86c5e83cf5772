"""Getting the slim model out."""
