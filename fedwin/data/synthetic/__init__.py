"""The generated hospitals."""
