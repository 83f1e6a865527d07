"""The routes, and who and what is refused."""

import asyncio
import hmac
import ipaddress
import logging
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Executor
from functools import partial
from importlib.resources import files
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from mtgraph.errors import UserError
from mtgraph.serving import api
from mtgraph.serving.batcher import Batcher, Job
from mtgraph.translation.translator import Translator

log = logging.getLogger(__name__)

MAX_BYTES, MAX_CHARACTERS, MAX_WAITING = 2**20, 100_000, 256
UPLOAD_SECONDS = 30  # Or a client that stalls would hold up the server's end for good.
POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


def application(
    translator: Translator, thread: Executor, key: str = "", in_context: bool = True
) -> web.Application:
    """thread: the model's. key: what /translate asks for. Without one, only localhost is served."""
    batcher = Batcher(partial(api.answers, in_context), thread)
    offered = api.languages(translator)
    text = files("mtgraph.serving").joinpath("page.html").read_text("utf-8")

    async def page(_: web.Request) -> web.Response:
        headers = {"Content-Security-Policy": POLICY}
        return web.Response(text=text, content_type="text/html", headers=headers)

    async def languages(_: web.Request) -> web.Response:
        return web.json_response(offered)

    async def translate(request: web.Request) -> web.Response:
        if (request.content_length or 0) > MAX_BYTES:  # Without waiting for all of it.
            raise web.HTTPRequestEntityTooLarge(MAX_BYTES, request.content_length or 0)
        fields = await _fields(request)
        given = str(fields.get("api_key")).encode(errors="replace")
        if key and not ("api_key" in fields and hmac.compare_digest(given, key.encode())):
            return _refusal(403, "Give this server's key as api_key.")
        # Any site can point a name of its own at 127.0.0.1, and so let a browser read the answer.
        if not key and not is_loopback(request.url.host or ""):
            return _refusal(403, "This server has no key, so call it localhost or 127.0.0.1.")
        asked = api.Request.of(fields)
        size = sum(len(own) or 1 for own in asked.texts)
        if size > MAX_CHARACTERS:
            return _refusal(413, f"q has over {MAX_CHARACTERS:,} characters. Send it in parts.")
        task = await asyncio.to_thread(api.Task.of, asked, translator)
        if len(batcher.waiting) >= MAX_WAITING:
            return _refusal(429, f"{MAX_WAITING} requests are waiting. Try again later.")
        return web.json_response(await batcher.result(Job(task.key, size, task)))

    async def working(_: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(batcher.run())
        yield
        task.cancel()

    app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BYTES)
    app.router.add_get("/", page)
    app.router.add_post("/translate", translate)
    for method in "GET", "POST":
        app.router.add_route(method, "/languages", languages)
    app.cleanup_ctx.append(working)
    return app


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def _fields(request: web.Request) -> Mapping[str, Any]:
    """LibreTranslate's clients send JSON, a form or a query."""
    try:
        is_json = request.content_type == "application/json"
        body = request.json() if is_json else request.post()
        return {**request.query, **await asyncio.wait_for(body, UPLOAD_SECONDS)}
    except asyncio.TimeoutError:
        raise web.HTTPRequestTimeout(text=f"Send a request within {UPLOAD_SECONDS} s.") from None
    except (ValueError, TypeError, LookupError, RecursionError, web.RequestPayloadError):
        raise UserError("Send a JSON object or a form, in UTF-8.") from None


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except UserError as error:
        return _refusal(400, str(error))
    except web.HTTPError as error:
        return _refusal(error.status, error.text or error.reason)
    except Exception:
        log.exception("A request failed.")
        return _refusal(500, "The translation failed. The server's log says why.")


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)
