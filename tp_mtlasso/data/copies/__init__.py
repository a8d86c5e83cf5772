"""Finding the copies and near-copies among samples."""
