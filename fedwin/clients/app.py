"""The ClientApp, the same on every runtime."""

from collections.abc import Callable
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedwin.clients import backbone, evaluation, probing, training_site, unseen_site
from fedwin.clients.gate import answer
from fedwin.clients.instruction import Instruction
from fedwin.clients.sources import Opener, open_sources
from fedwin.federation import protocol


def respond(message: Message, context: Context, opener: Opener = open_sources) -> Message:
    def handle(ins: Instruction) -> protocol.Packet[Any]:
        handlers: dict[str, Callable[[Instruction], protocol.Packet[Any]]] = {
            protocol.DESCRIBE: training_site.describe,
            protocol.CALIBRATE: training_site.calibrate,
            protocol.TRAIN: training_site.train,
            protocol.VALIDATE: evaluation.validate,
            protocol.BACKBONE: backbone.receive,
            protocol.SUMS: probing.sums,
            protocol.EPISODE: probing.episode,
            protocol.TUNE: evaluation.tune,
            protocol.SCORE: unseen_site.score,
        }
        return handlers[message.metadata.message_type](ins)

    return answer(message, context, handle, opener)


def add_routes(app: ClientApp, function: Callable[[Message, Context], Message]) -> None:
    for kind in protocol.ALL_KINDS:
        category, _, action = kind.partition(".")
        getattr(app, category)(action or "default")(function)


app = ClientApp()
add_routes(app, respond)
