"""This package turns batches of data into the moments of each layer's regression."""
