"""The server: the ServerApp, its round loop, aggregation, the bank and meta-episodes."""
