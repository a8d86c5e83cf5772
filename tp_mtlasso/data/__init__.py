"""Reading the user's inputs, splitting them into fitted and held-out samples, and batching them."""
