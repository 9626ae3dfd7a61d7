"""Simulated sites that share GPUs, each on a lane of this process."""

from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait

from flwr.app import Context, Message

from fedwin.clients.setup import Setup
from fedwin.devices.lanes import Lane
from fedwin.runtime.local.in_process import answer_on
from fedwin.runtime.pool import PATIENCE


class OnLanes:
    """An `Executor`. A client keeps to one lane, where its pixels, weights and graphs already are.

    `sizes` holds the images of each client that trains. Others go wherever the fewest images are.
    """

    def __init__(self, lanes: list[Lane], sizes: Mapping[str, int]) -> None:
        self._images = dict.fromkeys(lanes, 0)
        self._lanes: dict[str, Lane] = {}
        self._latest: dict[str, Future] = {}
        self._running: set[Future] = set()
        for client in sorted(sizes, key=lambda name: (-sizes[name], name)):
            self._deal(client, sizes[client])

    def submit(self, message: Message, context: Context) -> None:
        client = Setup.of(context).name
        if client in self._latest and self._latest[client].cancel():
            self._running.discard(self._latest[client])
        lane = self._lanes.get(client) or self._deal(client, max(self._images.values()))
        self._latest[client] = lane.submit(answer_on, lane.device, message, context)
        self._running.add(self._latest[client])

    def replies(self) -> list[Message]:
        done, self._running = wait(self._running, PATIENCE, FIRST_COMPLETED)
        self._latest = {client: job for client, job in self._latest.items() if job not in done}
        return [job.result()[0] for job in done]

    def _deal(self, client: str, images: int) -> Lane:
        lane = self._lanes[client] = min(self._images, key=self._images.__getitem__)
        self._images[lane] += max(images, 1)
        return lane
