"""From a mask's file to a class for each pixel."""
