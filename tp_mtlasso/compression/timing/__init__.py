"""Measuring a model's latency, and predicting it at other widths."""
