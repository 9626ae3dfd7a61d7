"""A Flower `Grid` whose simulated clients answer on a pool's workers.

Flower internals used: `Run`, `TaskIdentity`, `NodeInfo` and `Metadata._message_id`.
"""

import copy
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from flwr.app import Context, Message, RecordDict
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedwin.clients.app import app as client_app
from fedwin.clients.audit import AUDIT
from fedwin.clients.folder import BUDGET, LEDGER, ContextFolder, SiteFolder
from fedwin.clients.setup import Setup
from fedwin.devices import OutOfMemory
from fedwin.errors import UserError
from fedwin.federation.protocol import Failure
from fedwin.runtime.pool import Job, Pool, WorkerLost
from fedwin.strategies.exchange import send

logger = logging.getLogger(__name__)

RUN_ID = SERVER_ID = 1
_WRITING_ORDER = {BUDGET: 1, LEDGER: 2, AUDIT: 3}  # a reply, then its payment, then the records of both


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
    """A client for each setup. `sizes` holds their numbers of images, so that the largest start first."""

    def __init__(self, setups: list[Setup], pool: Pool, sizes: Mapping[str, int] | None = None) -> None:
        self._pool, self._sizes = pool, sizes or {}
        self._repeated: set[str] = set()  # the messages that have lost a worker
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
        """Queue a job for each. It waits for its client's late job, as both would write the same files."""
        ids = []
        for message in messages:
            ids.append(str(next(self._numbers)))
            message.metadata.__dict__["_message_id"] = ids[-1]
            node = message.metadata.dst_node_id
            size = self._sizes.get(self._setups[node].name, 0)
            self._pool.submit(Job(node, answer_on, (message, self._contexts[node]), size))
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies that are ready. Those to other messages are late, and are dropped."""
        wanted, replies = set(message_ids), []
        for job in self._pool.step():
            message, context = job.arguments
            awaited = message.metadata.message_id in wanted
            if isinstance(job.error, WorkerLost):
                self._recover(job, awaited)
                continue
            if job.error:
                raise job.error
            reply, state = job.result
            self.keep(context, state)
            if reply.has_error() and reply.error.code == Failure.MEMORY:
                raise OutOfMemory("at a site.")  # to go on without it would let the machine decide the result
            if awaited:
                replies.append(reply)
        return replies

    def keep(self, context: Context, state: RecordDict) -> None:
        """Take over a client's new state, before the server sees its reply."""
        context.state = state

    def _recover(self, job: Job, awaited: bool) -> None:
        """Repeat a job whose worker was lost, once, unless its deadline has passed."""
        message, context = job.arguments
        client = self._setups[context.node_id].name
        if not awaited:
            logger.warning(f"The worker for {client} {job.error}, after the deadline.")
        elif message.metadata.message_id in self._repeated:
            raise UserError(
                f"Two workers in turn were lost on the same job for {client}: the second {job.error}. If "
                "memory ran out, lower workers= or train.batch_size=. resume= continues the run."
            ) from job.error
        else:
            logger.warning(f"The worker for {client} {job.error}. A new one repeats its job.")
            self._repeated.add(message.metadata.message_id)
            self._pool.submit(job)


class CarryingGrid(SimulationGrid):
    """For workers on other machines: a client's files travel in its state, which its folder here mirrors."""

    def __init__(self, setups: list[Setup], pool: Pool, sizes: Mapping[str, int]) -> None:
        super().__init__([dataclasses.replace(setup, folder=None) for setup in setups], pool, sizes)
        self._folders: dict[int, SiteFolder] = {}
        for setup, (node, context) in zip(setups, self._contexts.items(), strict=True):
            folder = self._folders[node] = SiteFolder(Path(str(setup.folder)))
            for name in folder.names(""):
                ContextFolder(context).write(name, folder.read(name) or b"")

    def keep(self, context: Context, state: RecordDict) -> None:
        """Write what changed. Deleting comes last, so that a crash loses no state that a checkpoint names."""
        folder, before = self._folders[context.node_id], ContextFolder(context)
        super().keep(context, state)
        now = ContextFolder(context)
        for name in sorted(now.names(""), key=lambda name: _WRITING_ORDER.get(name, 0)):
            if before.read(name) != now.read(name):
                folder.write(name, now.read(name) or b"")
        for name in set(before.names("")) - set(now.names("")):
            folder.delete(name)


def answer_on(device: str, message: Message, context: Context) -> tuple[Message, RecordDict]:
    """Return the client's reply, computed on `device`, and its new state."""
    setup = Setup.of(context)
    if setup.device != device:
        context = copy.copy(context)
        context.node_config = context.node_config | dataclasses.replace(setup, device=device).node_config()
    # Kernels launch on the current GPU, wherever their tensors are. -1 selects none.
    with torch.cuda.device(device if device.startswith("cuda:") else -1):
        return client_app(message, context), context.state
