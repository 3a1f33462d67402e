"""The routes, inside the guards."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from bitlane.server.errors import ApiError
from bitlane.server.exchange import Endpoint
from bitlane.server.guards import KeyGuard, SiteGuard
from bitlane.server.metrics import Recorder
from bitlane.server.protocols.base import Generation, Query
from bitlane.server.protocols.chat import ChatRequest
from bitlane.server.protocols.completions import CompletionRequest
from bitlane.server.protocols.messages import CountRequest, MessagesRequest
from bitlane.server.protocols.responses import ResponsesRequest
from bitlane.server.protocols.tokens import DetokenizeRequest, TokenizeRequest
from bitlane.server.service import Service
from bitlane.server.settings import ServerSettings
from bitlane.server.wire import Json, JsonResponse

POSTS: dict[str, type[Generation | Query]] = {
    "/v1/chat/completions": ChatRequest,
    "/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
    "/v1/messages/count_tokens": CountRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
}


def make_app(service: Service) -> ASGIApp:
    return make_routes(service, partial(guarded, settings=service.settings))


def make_routes(service: Service, guard: Callable[[ASGIApp], ASGIApp] = lambda app: app) -> ASGIApp:
    routes = [Route(path, Endpoint(service, kind), methods=["POST"]) for path, kind in POSTS.items()] + _pages(service)
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal, ApiError: _refusal})
    return Recorder(guard(app), service.metrics, {route.path for route in routes})


def guarded(app: ASGIApp, settings: ServerSettings) -> ASGIApp:
    app = KeyGuard(app, settings.api_keys)
    origins = [origin.lower().removesuffix("/") for origin in settings.allowed_origins]
    if origins:  # outside the key, which a browser's preflight does not carry
        app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], allow_private_network=True, expose_headers=["*"])
    return SiteGuard(app, settings.allowed_hosts, origins)


def _pages(service: Service) -> list[Route]:
    info, card = service.model.info, _model_card(service)

    async def health(request: Request) -> Response:
        if service.model.failure:  # anyone may ask, so the cause is left out
            raise ApiError(
                "the device failed in its latest step; if that lasts, restart", status=503, code="device_failed"
            )
        return JsonResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def models(request: Request) -> Response:
        page = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
        return JsonResponse({"object": "list", "data": [card], **page})

    async def model(request: Request) -> Response:
        if request.path_params["name"] != card["id"]:
            raise ApiError(f"the server has only the model {card['id']!r}; ask for that", None, 404, "model_not_found")
        return JsonResponse(card)

    async def tokenizer_info(request: Request) -> Response:
        return JsonResponse({name: getattr(info, name) for name in ("bos_token", "eos_token", "chat_template")})

    return [
        *(Route(f"{prefix}/{page.__name__}", page) for page in (health, models) for prefix in ("", "/v1")),
        Route("/v1/models/{name:path}", model),
        Route("/metrics", metrics),
        Route("/tokenizer_info", tokenizer_info),
    ]


def _model_card(service: Service) -> Json:
    """With OpenAI's fields, and then Anthropic's."""
    name, context, now = service.alias, service.model.info.context, int(time.time())
    return {
        "id": name,
        "object": "model",
        "created": now,
        "owned_by": "bitlane",
        "max_model_len": context,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(now, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
    }


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response(request.scope)
    assert isinstance(error, HTTPException)
    message = f"there is no {request.method} {request.url.path!r:.80}; check the method and the base URL"
    response = ApiError(message, status=error.status_code).response(request.scope)
    response.headers.update(error.headers or {})
    return response
