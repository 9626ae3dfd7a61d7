"""Federated learning between hospitals, for models that work at a hospital that took no part."""

import os

__version__ = "0.1.0"

# Flower and Ray call home unless told not to, and Flower reads its switches when it is imported.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    RAY_USAGE_STATS_ENABLED="0",
)
