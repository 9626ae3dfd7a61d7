"""A hospital. `gate.py` takes each request through `disclosure`, `dp` and `masking` to its handler."""
