"""A KV connector that moves no data and takes its time.

A request with `"kv_transfer_params": {"tokens": N, "seconds": S}` waits S seconds for the KV of its first N tokens.
"""

import time
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


@dataclass
class Loads(KVConnectorMetadata):
    seconds: dict[str, float] = field(default_factory=dict)


class SlowConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._new_loads = Loads()
        self._deadlines: dict[str, float] = {}

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = max((request.kv_transfer_params or {}).get("tokens", 0) - num_computed_tokens, 0)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._new_loads.seconds[request.request_id] = request.kv_transfer_params["seconds"]

    def build_connector_meta(self, scheduler_output: Any) -> Loads:
        loads = self._new_loads
        self._new_loads = Loads()
        return loads

    def start_load_kv(self, *_: Any, **__: Any) -> None:
        for key, seconds in self._get_connector_metadata().seconds.items():
            self._deadlines[key] = time.monotonic() + seconds

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        loaded = {key for key, deadline in self._deadlines.items() if deadline <= time.monotonic()}
        for key in loaded:
            del self._deadlines[key]
        return None, loaded

    def wait_for_layer_load(self, layer_name: str) -> None:
        """No layer is loaded by itself."""

    def save_kv_layer(self, *_: Any, **__: Any) -> None:
        """Nothing is saved."""

    def wait_for_save(self) -> None:
        """Nothing is saved."""
