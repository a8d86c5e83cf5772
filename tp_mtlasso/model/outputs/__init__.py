"""What the columns of one output stand for: quantities in several units, or classes."""
