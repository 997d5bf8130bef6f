"""What routers send when one server prefills a request and another decodes it."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from kvtier.actors.settings.server import Settings
from kvtier.runtime.config import split_peer_endpoint
from kvtier.runtime.keys import Namespace, digest
from kvtier.runtime.operations import LeaseOptions, Source


def _first(given: object) -> object:
    """A router gives each prompt or sample a value. Here the first serves all, with each one's index."""
    return next(iter(given), None) if isinstance(given, list) else given


_Text = Annotated[str, Field(max_length=1024)]
Host = Annotated[_Text | None, BeforeValidator(_first)]
Port = Annotated[Annotated[int, Field(ge=0, le=65535)] | None, BeforeValidator(_first)]
Room = Annotated[Annotated[int, Field(ge=-(2**63), lt=2**64)] | None, BeforeValidator(_first)]


class _Remote(BaseModel):
    """A peer. Routers and engines add fields of their own, which are ignored."""

    model_config = ConfigDict(hide_input_in_errors=True)

    remote_host: Host = None
    remote_port: Port = None


class TransferParams(_Remote):
    """vLLM's `kv_transfer_params`. A router passes those of the prefill's reply to the decoder, unread."""

    do_remote_decode: bool | None = False
    do_remote_prefill: bool | None = False
    remote_request_id: _Text | None = None
    remote_kv_source: _Remote | None = None
    """llm-d's name for a peer that already has the prompt."""


class Part(NamedTuple):
    """This server's part in a request. A handoff's `room` is the name that both sides know it by."""

    prefills: bool = False
    room: str = ""
    source: Source | None = None

    def options(self, options: LeaseOptions, namespace: Namespace, index: int) -> LeaseOptions:
        """Add the handoff of the request's generation with this `index`. Private pages never leave."""
        handoff = ""
        if self.room and options.store:
            names = namespace.tenant, self.room, str(index)
            handoff = digest(*(name.encode() for name in names)).hex()[:32]
        if self.prefills:
            return replace(options, handoff=handoff, source=self.source)
        return replace(options, source=self.source and replace(self.source, handoff=handoff))

    def reply_field(self, settings: Settings) -> dict[str, Any]:
        """Return what a prefill's reply tells the decoder. Without a host, that asks all its peers."""
        host, port = split_peer_endpoint(settings.peer_endpoint) if settings.peer_endpoint else (None, None)
        params = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": "kvtier",
            "remote_request_id": self.room,
            "remote_block_ids": [],
            "remote_host": None if host in ("*", "0.0.0.0", "::") else host,
            "remote_port": port,
        }
        return {"kv_transfer_params": params}


def source_of(remote: _Remote | None) -> Source | None:
    return Source(remote.remote_host or "", remote.remote_port or 0) if remote else None
