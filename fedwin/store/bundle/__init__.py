"""The model bundle: writing it, checking it, and predicting with it."""
