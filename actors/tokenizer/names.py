"""Resolves the names in a request: its model, its adapter, and the namespace that its cache belongs to."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from kvtier.actors.tokenizer.bodies import Namespaced
from kvtier.actors.tokenizer.origin import TENANT
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.scheduler_client import SchedulerClient
from kvtier.actors.wire.link import Link
from kvtier.runtime.keys import Namespace

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass
class NameResolver:
    """It reads the cluster's state at each call, since weights and adapters change."""

    link: Link
    scheduler: SchedulerClient

    @property
    def model(self) -> str:
        """The served model's name, by default its path. Tenants see only the path's last part."""
        settings = self.link.settings
        path = self.link.cluster.model_path or settings.model_path
        if settings.tenants_config and not _HUB_ID.fullmatch(path):
            path = os.path.basename(os.path.abspath(path))
        return settings.served_model_name or path

    def namespace(self, owner: Namespaced) -> Namespace:
        adapter = self.link.cluster.adapters.loaded.get(owner.lora_path)
        if owner.lora_path and not adapter:
            self.scheduler.require_ready()
            raise Refusal(f"no adapter named {owner.lora_path!r:.100} is loaded")
        return Namespace(owner.cache_salt, owner.extra_key, adapter.digest if adapter else "", TENANT.get())

    def private(self, salt: str) -> Namespace:
        """Return the namespace of sessions and stored responses, which only tenant and salt divide."""
        return Namespace(salt, tenant=TENANT.get())

    def choose_adapter(self, owner: Namespaced, model: str) -> None:
        """Set `owner.lora_path` to the adapter that the request's `model` names, if it names one."""
        adapter = self.adapter_in(model)
        if adapter and owner.lora_path not in ("", adapter):
            raise Refusal("model and lora_path name different adapters")
        owner.lora_path = adapter or owner.lora_path

    def adapter_in(self, model: str) -> str:
        """Return the adapter that `model` names, as `NAME` or `BASE:NAME`, or "" for the base model.

        Many clients send a fixed name, so a server that never had an adapter takes any name without a colon.
        Any other unknown name may be meant for an adapter, and must not get the base model's output.
        """
        if model in ("", self.model):
            return ""
        adapters = self.link.cluster.adapters
        for name in model, model.removeprefix(f"{self.model}:"), model.partition(":")[2]:
            if name in adapters.loaded:
                return name
        paths = self.link.settings.model_path, self.link.cluster.model_path
        if model in ("default", *paths) and model not in adapters.unloaded:
            return ""
        self.scheduler.require_ready()  # Until then, the adapters may still be loading.
        if ":" in model or adapters.loaded or adapters.unloaded:
            why = f"it is neither {self.model!r} nor a loaded adapter"
            raise Refusal(f"the model {model!r:.100} does not exist: {why}", 404, "model_not_found")
        return ""
