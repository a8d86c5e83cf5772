"""One layer as least squares: choosing its inputs, and refitting it."""
