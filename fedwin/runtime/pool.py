"""Sharing clients' messages among resident workers, be they local processes or Ray's actors."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Protocol

from flwr.app import Context, Message, RecordDict

from fedwin.clients.setup import Setup
from fedwin.errors import UserError

logger = logging.getLogger(__name__)

PATIENCE = 0.25  # seconds that one look for replies may take


class WorkerLost(Exception):
    """A worker has ended. The text completes the sentence "The worker ..."."""


class Worker(Protocol):
    def start(self, message: Message, context: Context) -> Future:
        """Begin to answer a message, leaving `context` as it is."""

    def result(self, future: Future) -> tuple[Message, RecordDict]:
        """The reply and the client's new state, from a finished `start`. It may raise `WorkerLost`."""

    def restart(self) -> None:
        """Replace a lost worker, and wait until the new one is ready."""


@dataclass
class _Request:
    message: Message
    context: Context
    retried: bool = False


class Pool:
    """An `Executor`. Any worker can answer for any client, so a free one takes the largest that waits.

    `sizes` holds each client's number of images.
    """

    def __init__(self, workers: Sequence[Worker], sizes: Mapping[str, int]) -> None:
        self._idle, self._sizes = list(workers), sizes
        self._waiting: dict[str, _Request] = {}
        self._running: dict[Future, tuple[str, _Request, Worker]] = {}

    def submit(self, message: Message, context: Context) -> None:
        self._waiting[Setup.of(context).name] = _Request(message, context)

    def replies(self) -> list[Message]:
        self._dispatch()
        done, _ = wait(self._running, PATIENCE, FIRST_COMPLETED)
        replies = [reply for future in done if (reply := self._finish(future)) is not None]
        self._dispatch()
        return replies

    def keep(self, context: Context) -> None:
        """Called with a client's new state after each of its jobs, before the server sees the reply."""

    def _dispatch(self) -> None:
        """A client that is still busy with a late job waits for it, as both would write its files."""
        free = self._waiting.keys() - {client for client, _, _ in self._running.values()}
        while self._idle and free:
            client = min(free, key=lambda name: (-self._sizes.get(name, 0), name))
            free.remove(client)
            job, worker = self._waiting.pop(client), self._idle.pop(0)
            self._running[worker.start(job.message, job.context)] = client, job, worker

    def _finish(self, future: Future) -> Message | None:
        client, job, worker = self._running.pop(future)
        self._idle.insert(0, worker)
        try:
            reply, job.context.state = worker.result(future)
        except WorkerLost as lost:
            if job.retried:
                raise UserError(
                    f"Two workers in turn were lost on the same job for {client}: the second {lost}. If "
                    "memory ran out, lower workers= or train.batch_size=. resume= continues the run."
                ) from lost
            logger.warning(f"The worker for {client} {lost}. A new one repeats its job.")
            worker.restart()
            job.retried = True
            self._waiting.setdefault(client, job)
            return None
        self.keep(job.context)
        return reply
