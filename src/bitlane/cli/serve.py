"""bitlane serve"""

import json
import logging
import os
from typing import Annotated, Any, Literal

from typer import Option

from bitlane.cli.model_options import Context, ModelOptions, with_model_options
from bitlane.engine import ready_model
from bitlane.errors import BitlaneError
from bitlane.text.prompts import read_text

KEY_VARIABLES = ("BITLANE_API_KEY", "LLAMA_API_KEY")  # a server that had a key must not lose it with its name
# llama-server's flags for what is always so here.
ALWAYS = ("--jinja", "--metrics", "-cb", "--cont-batching", "--no-webui", "-kvu", "--kv-unified")


@with_model_options
def serve(
    options: ModelOptions,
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
    predict: Annotated[int, Option("-n", "--predict", "--n-predict", min=-1, help="Default max_tokens.")] = -1,
    temp: Annotated[float | None, Option("--temp", "--temperature", help="Default temperature.")] = None,
    top_k: Annotated[int | None, Option(help="Default top_k.")] = None,
    top_p: Annotated[float | None, Option(help="Default top_p.")] = None,
    min_p: Annotated[float | None, Option(help="Default min_p.")] = None,
    presence_penalty: Annotated[float | None, Option(help="Default presence_penalty.")] = None,
    frequency_penalty: Annotated[float | None, Option(help="Default frequency_penalty.")] = None,
    repeat_penalty: Annotated[float | None, Option(help="Default repeat_penalty.")] = None,
    seed: Annotated[int, Option("-s", "--seed", min=-1, help="Default seed; -1 is a new one each time.")] = -1,
    reasoning: Annotated[
        Literal["on", "off", "auto"], Option("-rea", "--reasoning", help="Default thinking.")
    ] = "auto",
    reasoning_budget: Annotated[int, Option(min=-1, help="Default budget for thinking; -1 is any.")] = -1,
    chat_template_kwargs: Annotated[str, Option(metavar="JSON", help="Default variables of the template.")] = "{}",
    always: Annotated[bool, Option(*ALWAYS, hidden=True)] = False,
    flash_attention: Annotated[str, Option("-fa", "--flash-attn", hidden=True)] = "on",
) -> None:
    """Serve a model over HTTP, in the protocols of OpenAI and Anthropic."""
    from bitlane import server  # the other commands start sooner without its libraries

    keys = _keys(api_key, api_key_file)
    variables = _variables(chat_template_kwargs)
    thinking = {"on": True, "off": False, "auto": variables.pop("enable_thinking", None)}[reasoning]
    sampling = {
        "max_tokens": _given(predict),
        "seed": _given(seed),
        "temperature": temp,
        "repeat_penalty": repeat_penalty,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
    }
    with server.bind(host, port) as listener:
        is_local = server.is_loopback(listener.getsockname()[0])
        if not (is_local or keys or allow_no_key):
            raise BitlaneError(f"anyone who can reach {host} could use the model; give --api-key, or --allow-no-key")
        with ready_model(options.open(context, _given(parallel))) as model:
            settings = server.ServerSettings(
                alias=alias or model.info.name,
                api_keys=keys,
                allowed_hosts=[host, *allow_host] if allow_host else [host] if is_local else ["*"],
                allowed_origins=[origin.lower().removesuffix("/") for origin in allow_origin or ()],
                max_queue=max_queue,
                client_timeout=timeout,
                shutdown_timeout=shutdown_timeout,
                defaults={name: value for name, value in sampling.items() if value is not None},
                chat_defaults={
                    "thinking": thinking,
                    "thinking_budget": _given(reasoning_budget),
                    "variables": variables,
                },
            )
            logging.getLogger("bitlane.server").setLevel(logging.INFO)
            server.serve(model, settings, listener)


def _given(count: int) -> int | None:
    return None if count == -1 else count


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


def _variables(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise BitlaneError(f"--chat-template-kwargs is {text!r:.40}; give a JSON object") from None
