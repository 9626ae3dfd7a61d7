"""Real nodes: a SuperLink in the server's process, and nodes that connect to it."""
