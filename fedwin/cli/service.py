"""What a command needs in order to run under a supervisor such as systemd."""

import os
import signal
import threading


def as_service() -> None:
    """Treat SIGTERM as Ctrl-C, and keep gRPC's own log out of the terminal. Call it before gRPC loads."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
