"""Models by name or folder, each with its way of making inputs and of being saved."""
