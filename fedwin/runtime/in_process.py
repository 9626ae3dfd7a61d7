"""Clients that take turns in the server's own process."""

from collections import deque

from flwr.app import Context, Message

from fedwin.clients.app import app as client_app


class InProcess:
    def __init__(self) -> None:
        self._waiting: deque[tuple[Message, Context]] = deque()

    def submit(self, message: Message, context: Context) -> None:
        self._waiting.append((message, context))

    def replies(self) -> list[Message]:
        return [client_app(*self._waiting.popleft())] if self._waiting else []
