"""The files that let a server and its sites know each other: certificates, keys and the registry."""
