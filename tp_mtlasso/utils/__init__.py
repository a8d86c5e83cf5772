"""General helpers that know nothing about pruning."""
