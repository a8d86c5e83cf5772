"""Saying what a step did."""
