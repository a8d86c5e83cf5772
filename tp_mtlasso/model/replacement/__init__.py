"""Modules that replace a model's original ones, during pruning or for good."""
