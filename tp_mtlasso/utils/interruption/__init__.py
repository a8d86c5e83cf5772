"""Saving finished work when the command is interrupted, and going on after it was killed."""
