"""Detection of each output's task from the model's configuration, last layers and values."""
