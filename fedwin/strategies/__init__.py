"""The server: `rounds.py` conducts a run, and `server.py` holds each step of it."""
