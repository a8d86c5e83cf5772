"""Dividing the samples among fitting, the search and the verdict."""
