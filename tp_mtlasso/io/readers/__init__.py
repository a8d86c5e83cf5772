"""Readers that yield the user's texts, numbers, images or recordings in a seeded random order."""
