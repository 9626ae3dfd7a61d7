"""Linear probes on a frozen network's window statistics. Nothing here knows of sites' messages."""
