"""What a node and its server add to Flower's activation call."""

VERSION_HEADER = "fedwin-version"  # from the node
NAME_HEADER = "fedwin-site-bin"  # from the server: the name under which the node's key is registered

UNKNOWN_KEY = "its key is not registered"
REVOKED = "its key was revoked"
