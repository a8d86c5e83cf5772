"""Measurements that anyone can repeat. `python -m examples.benchmarks` makes the headline ones."""
