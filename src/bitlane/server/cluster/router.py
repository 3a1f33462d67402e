"""Which replica gets a request. Ray's interface for this is alpha, so all use of it is here."""

import hashlib
from collections import Counter
from typing import Any

from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from bitlane.server.cluster.affinity import Affinity


class AffinityRouter(RequestRouter):
    """Each key ranks the replicas by a hash. So all gateways agree, and a new replica takes few keys from the rest."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Ray's own counts lag behind a burst, and lapse during a long reply.
        self._open: dict[str, tuple[PendingRequest, ReplicaID]] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """The replicas to try first, and those to try if they refuse."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        affinity: Affinity = pending_request.kwargs["affinity"]

        def rank(replica: RunningReplica) -> bytes:
            return hashlib.blake2b(affinity.key + replica.replica_id.unique_id.encode()).digest()

        ranked = sorted(candidate_replicas, key=rank)
        self._open = {key: each for key, each in self._open.items() if not each[0].future.cancelled()}
        loads = Counter(replica_id for _, replica_id in self._open.values())
        chosen = ranked[affinity.choose([loads[replica.replica_id] for replica in ranked])]
        self._open[pending_request.metadata.internal_request_id] = pending_request, chosen.replica_id
        return [[chosen], candidate_replicas]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        if (key := pending_request.metadata.internal_request_id) in self._open:  # or it has ended already
            self._open[key] = pending_request, replica_id

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._open.pop(internal_request_id, None)


ROUTING = RequestRouterConfig(request_router_class=f"{__name__}.{AffinityRouter.__name__}")
