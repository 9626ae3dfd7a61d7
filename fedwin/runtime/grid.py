"""A Flower `Grid` for simulated clients, over any way of running the ClientApp.

Flower internals used: `Run`, `TaskIdentity`, `NodeInfo` and `Metadata._message_id`.
"""

import itertools
from collections.abc import Iterable
from typing import Protocol

from flwr.app import Context, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedwin.clients.setup import Setup
from fedwin.devices.memory import OutOfMemory
from fedwin.federation.protocol import Failure
from fedwin.store.run_folder import RunFolder
from fedwin.strategies.app import app as server_app
from fedwin.strategies.exchange import send

RUN_ID = SERVER_ID = 1


class Executor(Protocol):
    """Runs the ClientApp, for one message of a client at a time."""

    def submit(self, message: Message, context: Context) -> None:
        """It replaces a message of the same client that has not started: that one's deadline is past."""

    def replies(self) -> list[Message]:
        """The replies that are ready. It may wait briefly for one."""


class BaseGrid(Grid):
    """The methods that are the same however messages travel."""

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        return send(self, messages, timeout)


class SimulationGrid(BaseGrid):
    def __init__(self, setups: list[Setup], executor: Executor) -> None:
        self._executor = executor
        self._setups = dict(enumerate(setups, SERVER_ID + 1))
        self._contexts = {
            node: Context(RUN_ID, node, setup.node_config(), RecordDict(), {})
            for node, setup in self._setups.items()
        }
        self._numbers = itertools.count()
        self.set_run(Run.create_empty(RUN_ID))

    def set_run(self, run: Run) -> None:
        self._run = run
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run.run_id, SERVER_ID, 1

    @property
    def run(self) -> Run:
        return self._run

    def get_node_ids(self) -> list[int]:
        return list(self._setups)

    def get_nodes(self) -> list[NodeInfo]:
        return [NodeInfo(node_id=node, name=setup.name) for node, setup in self._setups.items()]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            ids.append(str(next(self._numbers)))
            message.metadata.__dict__["_message_id"] = ids[-1]
            self._executor.submit(message, self._contexts[message.metadata.dst_node_id])
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Replies to other messages are late ones, and are dropped."""
        wanted, replies = set(message_ids), self._executor.replies()
        if any(reply.has_error() and reply.error.code == Failure.MEMORY for reply in replies):
            raise OutOfMemory("at a site.")  # to go on without it would let the machine decide the result
        return [reply for reply in replies if reply.metadata.reply_to_message_id in wanted]


def run_server(folder: RunFolder, setups: list[Setup], executor: Executor) -> None:
    context = Context(RUN_ID, SERVER_ID, {}, RecordDict(), {"run": str(folder.path)})
    server_app(SimulationGrid(setups, executor), context)
