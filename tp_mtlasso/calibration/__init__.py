"""From batches to the moments of each layer's regression."""
