"""The limit on memory, and sharing it out."""
