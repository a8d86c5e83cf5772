"""Scoring a model on the user's labels, with samples that had no part in pruning it."""
