"""Which replica gets a request. Ray's interface for this is alpha, so all use of it is here."""

import hashlib

from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from bitlane.server.cluster.affinity import Affinity


class AffinityRouter(RequestRouter):
    """Each key ranks the replicas by a hash. So all gateways agree, and a new replica takes few keys from the rest."""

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
        loads = [self.replica_queue_len_cache.get(replica.replica_id) or 0 for replica in ranked]
        return [[ranked[affinity.choose(loads)]], candidate_replicas]


ROUTING = RequestRouterConfig(request_router_class=f"{__name__}.{AffinityRouter.__name__}")
