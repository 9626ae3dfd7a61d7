"""Every Flower internal that deployment uses. Pinned to 1.42, whose SuperLink still speaks gRPC.

- The Fleet API's messages and stubs: `flwr.proto`, and `message_to_proto`, `message_from_proto`.
- Node authentication: the server's interceptor, the headers that it reads, and `sign_message`.
- The SuperLink: `FleetServicer`, its error translation, and the in-memory state and object store.
- Messages as trees of hashed objects: `flwr.supercore.inflatable`, `Metadata._message_id`.
- `TaskIdentity`, without which no `Message` can be made.
- `InMemoryGrid`, by which Flower's simulations are known.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import (
    FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    PUBLIC_KEY_HEADER,
    SIGNATURE_HEADER,
    SUPERLINK_NODE_ID,
    TIMESTAMP_HEADER,
    Status,
)
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto import heartbeat_pb2 as heartbeat
from flwr.proto import message_pb2 as objects
from flwr.proto.fleet_pb2_grpc import FleetStub, add_FleetServicer_to_server
from flwr.proto.node_pb2 import Node, NodeInfo
from flwr.server.superlink.fleet.grpc_rere.fleet_servicer import FleetServicer
from flwr.server.superlink.fleet.grpc_rere.node_auth_server_interceptor import NodeAuthServerInterceptor
from flwr.server.superlink.linkstate import InMemoryLinkState, LinkStateFactory
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID, TaskType
from flwr.supercore.date import now
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_head_values_from_object_content,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.interceptors import RpcErrorTranslationServerInterceptor
from flwr.supercore.object_store import NoObjectInStoreError, ObjectStoreFactory
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid

__all__ = [
    "PUBLIC_KEY_HEADER",
    "FleetServicer",
    "InMemoryGrid",
    "NoObjectInStoreError",
    "Node",
    "NodeInfo",
    "Run",
    "fleet",
    "heartbeat",
    "message_from_proto",
    "objects",
    "public_key_to_bytes",
]

# An array travels in chunks, so no single call need be larger than this.
CHUNK = FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
LARGEST_CALL = CHUNK + 2**20


class TooLarge(ValueError):
    """A message is larger than its receiver allows."""


@dataclass(frozen=True)
class Parcel:
    """A message as it travels: an envelope, and a tree of objects that are named by their hashes."""

    envelope: objects.Message
    tree: objects.ObjectTree
    _parts: dict

    @classmethod
    def of(cls, message: Message) -> "Parcel":
        with no_object_id_recompute():
            message.metadata.__dict__["_message_id"] = message.object_id
            envelope = message_to_proto(remove_content_from_message(message))
            return cls(envelope, get_object_tree(message), get_all_nested_objects(message))

    def content(self, object_id: str) -> bytes:
        return self._parts[object_id].deflate()


def object_ids(tree: objects.ObjectTree) -> list[str]:
    return list(dict.fromkeys(branch.object_id for branch in iterate_object_tree(tree)))


def assemble(message_id: str, contents: dict[str, bytes], largest: int) -> Message:
    """The message in `contents`, which it empties. An array may repeat a chunk, so its size is checked."""
    if sum(_array_sizes(contents)) > largest:
        raise TooLarge
    message = inflate_object_from_contents(message_id, contents)
    if not isinstance(message, Message):
        raise ValueError("the root object is not a message")
    message.metadata.__dict__["_message_id"] = message_id
    return message


def _array_sizes(contents: dict[str, bytes]) -> Iterator[int]:
    for content in contents.values():
        kind, chunks, length = get_object_head_values_from_object_content(content)
        if kind == "Array":
            order = json.loads(content[-length:])["arraychunk_ids"]
            yield from (len(contents[chunks[index]]) for index in order)


class _Signer(grpc.UnaryUnaryClientInterceptor):
    """Adds to each call a node's public key, the time, and its signature of that time."""

    def __init__(self, key: ec.EllipticCurvePrivateKey) -> None:
        self._key = key

    def intercept_unary_unary(self, continuation: Callable[..., Any], details: Any, request: Any) -> Any:
        moment = now().isoformat()
        proof = [
            (PUBLIC_KEY_HEADER, public_key_to_bytes(self._key.public_key())),
            (TIMESTAMP_HEADER, moment),
            (SIGNATURE_HEADER, sign_message(self._key, moment.encode())),
        ]
        return continuation(details._replace(metadata=[*(details.metadata or ()), *proof]), request)


def signed_stub(channel: grpc.Channel, key: ec.EllipticCurvePrivateKey) -> FleetStub:
    return FleetStub(grpc.intercept_channel(channel, _Signer(key)))


class SuperLinkState:
    """A SuperLink's nodes, messages and objects, in memory, with one run that is under way."""

    def __init__(self) -> None:
        stores = ObjectStoreFactory()
        states = LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), stores)
        self.factories = states, stores
        self.interceptors = [RpcErrorTranslationServerInterceptor(), NodeAuthServerInterceptor(states)]
        state = states.state()
        assert isinstance(state, InMemoryLinkState)
        self._state, self.objects = state, stores.store()
        run_id = state.create_run(
            None, None, None, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        self.run = state.get_run_info(run_ids=[run_id])[0]
        (task,) = state.task_store.values()
        task.status.status = Status.RUNNING
        TaskIdentity.run_id, TaskIdentity.node_id = run_id, SUPERLINK_NODE_ID
        TaskIdentity.task_id = task.task_id

    def register(self, name: str, public_key: bytes) -> int:
        self._state.node_public_key_to_node_id.pop(public_key, None)  # a revoked key may be restored
        return self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0, name=name)

    def unregister(self, node_id: int) -> None:
        self._state.delete_node(NOOP_FLWR_AID, node_id)

    def online(self) -> list[NodeInfo]:
        return list(self._state.get_node_info(statuses=["online"]))

    def post(self, parcel: Parcel) -> None:
        """Store a request with all its objects, so that a node never finds it half there."""
        for object_id in self.objects.preregister(self.run.run_id, parcel.tree):
            self.objects.put(object_id, parcel.content(object_id))
        self._state.store_message_ins(message_from_proto(parcel.envelope))

    def end_sessions(self) -> None:
        """Flower would discard a reply once one of its objects takes 180 s. Here `deadline` decides."""
        self._state.delete_sessions_in_run(self.run.run_id)

    def withdraw(self, request_id: str, reply_id: str | None) -> None:
        self._state.delete_messages({request_id})
        for message_id in filter(None, (request_id, reply_id)):
            self.objects.delete(message_id)


def add_servicer(servicer: FleetServicer, server: grpc.Server) -> None:
    add_FleetServicer_to_server(servicer, server)
