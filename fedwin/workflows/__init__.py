"""What commands and the Python API both call."""
