"""Batches in, Gram matrices out."""
