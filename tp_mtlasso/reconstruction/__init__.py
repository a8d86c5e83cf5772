"""From given widths to a slim model."""
