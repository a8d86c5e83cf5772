"""Users' files, as a seeded sample of images, texts or arrays."""
