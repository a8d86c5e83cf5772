"""This package runs a model one layer at a time, by pausing its forward passes."""
