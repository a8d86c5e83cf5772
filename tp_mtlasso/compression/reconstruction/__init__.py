"""Building a slim model of given widths, by choosing neurons and refitting layers."""
