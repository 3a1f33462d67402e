"""The application for Ray Serve, and running it on a cluster that is already there."""

import logging
import signal
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from ray import serve
from ray.serve import Application

from bitlane.engine import Model, load
from bitlane.engine.budget import CPU_PARALLEL, GPU_PARALLEL
from bitlane.errors import BitlaneError
from bitlane.server.cluster.gateway import Gateway
from bitlane.server.cluster.replica import Replica
from bitlane.server.cluster.router import ROUTING
from bitlane.server.guards import ANY
from bitlane.server.keys import read_keys
from bitlane.server.settings import ServerSettings

log = logging.getLogger("bitlane.server")

NAME = "bitlane"
GPU_THREADS = 2  # one for the engine, and one for HTTP
REQUESTS_A_GATEWAY = 128  # past which there are more gateways
HEALTH_SECONDS = 2
RUNTIME = {
    "env_vars": {
        # By gRPC an event costs half the CPU time that it does through Ray's object store. A body may be large.
        "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
        "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
        # Ray kills a proxy that is not up after three of these, and on a busy node its own 5 are too few.
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",
    }
}


@dataclass(frozen=True, kw_only=True)
class Replicas:
    """`load` runs on each of them, with the device, threads and `parallel` that are named here."""

    load: Callable[[], Model]
    device: str
    threads: int | None
    parallel: int | None
    least: int
    most: int

    def __post_init__(self) -> None:
        if self.device == "auto" or not (self.gpus or self.threads):
            raise BitlaneError("Ray must know what to reserve; give the device cuda, or cpu and a count of threads")
        if self.most < self.least:
            raise BitlaneError(f"the most replicas, {self.most}, are fewer than {self.least}; give more")

    @property
    def gpus(self) -> int:
        return sum(name.startswith(("cuda", "hip")) for name in self.device.split(","))

    @property
    def cpus(self) -> int:
        return self.threads or GPU_THREADS


def application(replicas: Replicas, settings: ServerSettings) -> Application:
    """Requests beyond a step's sequences wait, so that count is the load at which Ray adds a replica."""
    a_step = replicas.parallel or (GPU_PARALLEL if replicas.gpus else CPU_PARALLEL)
    scaling = {"min_replicas": replicas.least, "max_replicas": replicas.most, "target_ongoing_requests": a_step}
    shared = {
        "graceful_shutdown_timeout_s": settings.shutdown_timeout,
        "logging_config": {"enable_access_log": False},
    }
    engines = serve.deployment(
        Replica,
        **({"autoscaling_config": scaling} if replicas.most > replicas.least else {"num_replicas": replicas.least}),
        ray_actor_options={"num_gpus": replicas.gpus, "num_cpus": replicas.cpus, "runtime_env": RUNTIME},
        max_ongoing_requests=2 * settings.max_queue,  # so that its own limit refuses first
        max_queued_requests=settings.max_queue,
        request_router_config=ROUTING,
        health_check_period_s=HEALTH_SECONDS,
        **shared,
    )
    gateways = serve.deployment(
        Gateway,
        autoscaling_config={"max_replicas": replicas.most, "target_ongoing_requests": REQUESTS_A_GATEWAY},
        ray_actor_options={"num_cpus": 0, "runtime_env": RUNTIME},
        max_ongoing_requests=2 * settings.max_queue * replicas.most,
        **shared,
    )
    return gateways.bind(engines.bind(replicas.load, replace(settings, api_keys=())), settings)


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str
    load: dict[str, Any] = {}
    replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None
    allow_no_key: bool = False
    server: ServerSettings = ServerSettings()


def build(args: Mapping[str, Any]) -> Application:
    """For `serve run` and KubeRay. It cannot know where Ray listens, so it takes that to be off loopback."""
    try:
        given = Arguments.model_validate(args)
    except ValidationError as error:
        first = error.errors()[0]
        raise BitlaneError(f"args.{'.'.join(map(str, first['loc']))} is wrong: {first['msg']}") from None
    if given.server.api_keys:
        raise BitlaneError("Ray shows an application's args to all who ask; give the keys in BITLANE_API_KEY")
    hosts = given.server.allowed_hosts if "allowed_hosts" in args.get("server", {}) else [ANY]
    settings = replace(given.server, api_keys=read_keys(), allowed_hosts=hosts)
    if not (settings.api_keys or given.allow_no_key):
        raise BitlaneError("anyone who can reach Ray's proxy could use the model; set BITLANE_API_KEY, or allow_no_key")
    options: dict[str, Any] = {"device": "cuda", **given.load}
    replicas = Replicas(
        load=partial(load, given.model, **options),
        device=options["device"],
        threads=options.get("threads"),
        parallel=options.get("parallel"),
        least=given.replicas,
        most=given.max_replicas or given.replicas,
    )
    return application(replicas, settings)


def serve_on(
    address: str, replicas: Replicas, settings: ServerSettings, host: str, port: int, *, may_expose: bool
) -> None:
    """Until SIGTERM or Ctrl-C, and then the application is taken down."""
    if address in ("", "local"):  # for which Ray would start a cluster
        raise BitlaneError(f"--ray is {address!r}; start a cluster with `ray start`, and give its address, or auto")
    try:
        ray.init(address, runtime_env=RUNTIME, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise BitlaneError(f"there is no Ray cluster at {address!r}: {error}") from error
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # after Ray has set its own
    was_running = bool(serve.status().proxies)
    if was_running and not may_expose:
        raise BitlaneError("Ray Serve already listens, at its own address; give --api-key, or run `serve shutdown`")
    try:
        serve.start("HeadOnly", {"host": host, "port": port}, logging_config={"enable_access_log": False})
        reserved = replicas.least, replicas.gpus, replicas.cpus
        log.info("waiting until Ray has room for %d replicas, each with %d GPUs and %d CPUs", *reserved)
        serve.run(application(replicas, settings), name=NAME)
        where = "where Ray Serve already did" if was_running else f"on http://{host}:{port} of the head node"
        log.info("%d replicas are listening %s", replicas.least, where)
        threading.Event().wait()
    except KeyboardInterrupt:
        pass
    except (RuntimeError, TimeoutError, ray.exceptions.RayError) as error:
        raise BitlaneError(f"Ray could not start the replicas: {str(error).strip().splitlines()[-1]}") from error
    finally:
        serve.delete(NAME)
        if not (was_running or serve.status().applications):
            serve.shutdown()
