"""Choosing widths, refitting and distilling the slim model, and reporting on it."""
