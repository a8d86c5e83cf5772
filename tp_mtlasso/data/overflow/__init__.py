"""Data beyond what fits the refit's needs, which waits on disk until recovery trains on it."""
