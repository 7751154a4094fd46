"""Data on disk: finding the files, reading each format, and joining them into one input."""
