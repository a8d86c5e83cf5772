"""Readers that draw a seeded sample of images, texts or arrays from the user's files."""
