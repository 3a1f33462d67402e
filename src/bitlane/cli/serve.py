"""bitlane serve"""

import importlib
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated

from typer import Option

from bitlane.cli.model_options import Context, ModelOptions, listed
from bitlane.cli.options import with_option_groups
from bitlane.cli.reply_options import ReplyOptions
from bitlane.engine import Model, ready_model
from bitlane.errors import BitlaneError


@with_option_groups
def serve(
    options: ModelOptions,
    replies: ReplyOptions,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    alias: Annotated[str | None, Option("-a", "--alias", help="The model's name. By default, its file's.")] = None,
    context: Context = None,
    parallel: Annotated[int, Option("-np", "--parallel", min=-1, help="Most sequences in a step; -1 suits.")] = -1,
    api_key: Annotated[
        list[str] | None, Option(metavar="KEY", help="Require this. Repeatable. By default, $BITLANE_API_KEY.")
    ] = None,
    api_key_file: Annotated[str | None, Option(metavar="FILE", help="Keys, one a line.")] = None,
    allow_no_key: Annotated[bool, Option("--allow-no-key", help="Listen off loopback without a key.")] = False,
    allow_host: Annotated[list[str] | None, Option(metavar="NAME", help="Admit this Host. Repeatable.")] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Admit the pages of this site. Repeatable.")
    ] = None,
    max_queue: Annotated[int, Option(min=1, help="Most replies that run or wait.")] = 1024,
    timeout: Annotated[int, Option("-to", "--timeout", min=1, help="Seconds that a client may stall.")] = 60,
    shutdown_timeout: Annotated[int, Option(min=0, help="Seconds that replies may run after SIGTERM.")] = 20,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run as replicas on this Ray cluster.")] = None,
    replicas: Annotated[int | None, Option(min=1, help="How many, with --ray. By default, one.")] = None,
    max_replicas: Annotated[int | None, Option(min=1, help="Up to how many, while requests wait.")] = None,
) -> None:
    """Serve a model over HTTP, in the protocols of OpenAI and Anthropic.

    The flags that shape a reply give the defaults of requests.
    """
    from bitlane import server  # the other commands start sooner without its libraries

    keys = server.read_keys(api_key, api_key_file)
    is_local, may_expose = server.is_loopback(host), bool(keys) or allow_no_key
    if not (is_local or may_expose):
        raise BitlaneError(f"anyone who can reach {host} could use the model; give --api-key, or --allow-no-key")
    settings = server.ServerSettings(
        alias=alias,
        api_keys=keys,
        allowed_hosts=[host, *allow_host] if allow_host else [host] if is_local else ["*"],
        allowed_origins=allow_origin or (),
        max_queue=max_queue,
        client_timeout=timeout,
        shutdown_timeout=shutdown_timeout,
        defaults=replies.sampling(),
        chat_defaults=replies.turn(),
    )
    sizes = context, None if parallel == -1 else parallel
    logging.getLogger("bitlane.server").setLevel(logging.INFO)
    if ray is None:
        if replicas or max_replicas:
            raise BitlaneError("replicas run on a Ray cluster; give its address with --ray")
        with server.bind(host, port) as listener, _load(options, *sizes) as model:
            server.serve(model, settings, listener)
        return
    if not port:
        raise BitlaneError("Ray cannot take a free port; give --port")
    options = _with_absolute_paths(options)
    cluster, engine = _cluster(), options.settings(*sizes)
    wanted = cluster.Replicas(
        load=partial(_load, options, *sizes),
        device=engine.device,
        threads=engine.threads,
        parallel=engine.parallel,
        least=replicas or 1,
        most=max_replicas or replicas or 1,
    )
    cluster.serve_on(ray, wanted, settings, host, port, may_expose=may_expose)


def _load(options: ModelOptions, context: int | None, parallel: int | None) -> Model:
    return ready_model(options.open(context, parallel))


def _with_absolute_paths(options: ModelOptions) -> ModelOptions:
    """Replicas start in another folder. What names no file here is a hub id, or a path on their nodes."""

    def absolute(name: str) -> str:
        is_here = any(Path(path).exists() for path in (name, name.rpartition(":")[0]) if path)  # a scale may follow
        return str(Path(name).absolute()) if is_here else name

    return replace(
        options,
        model=options.model and absolute(options.model),
        draft_model=options.draft_model and absolute(options.draft_model),
        chat_template_file=options.chat_template_file and absolute(options.chat_template_file),
        lora=[*map(absolute, listed(options.lora))],
        lora_scaled=[*map(absolute, listed(options.lora_scaled))],
    )


def _cluster() -> ModuleType:
    try:
        return importlib.import_module("bitlane.server.cluster")
    except ImportError as error:
        raise BitlaneError(f"--ray needs Ray Serve, and {error.name} is missing; install the extra `ray`") from error
