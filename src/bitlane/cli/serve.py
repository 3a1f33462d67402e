"""bitlane serve"""

import logging
import os
from typing import Annotated

from typer import Option

from bitlane.cli.model_options import Context, ModelOptions
from bitlane.cli.options import with_option_groups
from bitlane.cli.reply_options import ReplyOptions
from bitlane.engine import ready_model
from bitlane.errors import BitlaneError
from bitlane.text.prompts import read_text

KEY_VARIABLES = ("BITLANE_API_KEY", "LLAMA_API_KEY")  # a server that had a key must not lose it with its name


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
        list[str] | None, Option(metavar="KEY", help=f"Require this. Repeatable. By default, ${KEY_VARIABLES[0]}.")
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
) -> None:
    """Serve a model over HTTP, in the protocols of OpenAI and Anthropic.

    The flags that shape a reply give the defaults of requests.
    """
    from bitlane import server  # the other commands start sooner without its libraries

    keys = _keys(api_key, api_key_file)
    defaults, chat_defaults = replies.sampling(), replies.turn()
    with server.bind(host, port) as listener:
        is_local = server.is_loopback(listener.getsockname()[0])
        if not (is_local or keys or allow_no_key):
            raise BitlaneError(f"anyone who can reach {host} could use the model; give --api-key, or --allow-no-key")
        with ready_model(options.open(context, None if parallel == -1 else parallel)) as model:
            settings = server.ServerSettings(
                alias=alias or model.info.name,
                api_keys=keys,
                allowed_hosts=[host, *allow_host] if allow_host else [host] if is_local else ["*"],
                allowed_origins=[origin.lower().removesuffix("/") for origin in allow_origin or ()],
                max_queue=max_queue,
                client_timeout=timeout,
                shutdown_timeout=shutdown_timeout,
                defaults=defaults,
                chat_defaults=chat_defaults,
            )
            logging.getLogger("bitlane.server").setLevel(logging.INFO)
            server.serve(model, settings, listener)


def _keys(given: list[str] | None, file: str | None) -> list[str]:
    """As in llama-server, commas part keys. An empty one, as from an unset variable, must not open the server."""
    if given is None and file is None:
        given = [os.environ[name] for name in KEY_VARIABLES if name in os.environ][:1]
    keys = [key.strip() for text in given or () for key in text.split(",")]
    if file is not None:
        keys += [line.strip() for line in read_text(file).splitlines() if line.strip() and line[0] != "#"] or [""]
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise BitlaneError("an API key is empty, or not printable ASCII; give another, or none")
    return keys
