"""Models by name or folder, their kinds of input, and the folder that the command writes."""
