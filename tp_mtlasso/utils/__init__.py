"""What knows neither pruning nor models."""
