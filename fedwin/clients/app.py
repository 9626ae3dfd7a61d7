"""The ClientApp, the same on every runtime."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedwin.clients.gate import respond
from fedwin.federation import protocol


def add_routes(app: ClientApp, function: Callable[[Message, Context], Message]) -> None:
    """Have `function` answer every kind of request."""
    for kind in protocol.ALL_KINDS:
        category, _, action = kind.partition(".")
        getattr(app, category)(action or "default")(function)


app = ClientApp()
add_routes(app, respond)
