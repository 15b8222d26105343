"""The HTTP server. It starts when an episode first asks for its address, on a thread and an event loop of its own, so
that it notices a client's leaving while a rollout function holds the scheduler's loop."""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import threading
import time
import urllib.request
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from rlmega.config.rl import EndpointConfig
from rlmega.errors import InputError
from rlmega.rollout.conversation import MODEL
from rlmega.rollout.endpoint import protocol
from rlmega.rollout.endpoint.protocol import ChatReply, Refusal
from rlmega.rollout.endpoint.session import Pending, Session
from rlmega.rollout.guard import Limit
from rlmega.rollout.history import History
from rlmega.rollout.template import Variables
from rlmega.support.descriptors import allow_descriptors

T = TypeVar("T")
MOST_BODY_BYTES = 32 * 2**20
_KEEP_ALIVE_S = 10  # between signs of life to a client that waits
_POLL_S = 0.2
_BLOCKED_S = 5  # after which a function is taken to be waiting for its own request, without `await`
_DESCRIPTORS = 65536  # each request in flight is a socket, and another if its client is in this process


@dataclass
class _Episode:
    session: Session
    loop: asyncio.AbstractEventLoop  # the scheduler's
    limit: Limit | None


def check_host(config: EndpointConfig) -> None:
    """Raises InputError."""
    if not config.host.strip():  # a socket would take that for every interface
        raise InputError("rollout.endpoint.host is empty. Give an address, or leave the key out for loopback.")
    try:
        _listen(config.host).close()
    except (OSError, TypeError, UnicodeError) as error:
        raise InputError(f"rollout.endpoint.host: cannot listen on {config.host!r:.80}: {error}.") from None


def bypass_proxies(config: EndpointConfig) -> None:
    """Or a client in this process, or in one that it starts, would send its key and its requests to the proxy."""
    if not {"http", "all"} & urllib.request.getproxies_environment().keys():
        return
    known = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if known != "*":
        hosts = dict.fromkeys(filter(None, [*known.split(","), _name(config.host).strip("[]")]))
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts)))


class Endpoint:
    def __init__(self, config: EndpointConfig) -> None:
        self._config = config
        self._episodes: dict[str, _Episode] = {}  # by their keys
        self._lock = threading.Lock()
        self._running = contextlib.ExitStack()
        self._url: str | None = None
        self._patience: float = _BLOCKED_S

    @contextlib.contextmanager
    def episode(
        self, history: History, variables: Variables, limit: Limit | None
    ) -> Iterator[Callable[[], tuple[str, str]]]:
        """Yields a function that gives the address and a key, which works until the block ends."""
        key = f"sk-{secrets.token_hex(24)}"
        session = Session(history, variables, self._config.max_requests)
        self._episodes[key] = _Episode(session, asyncio.get_running_loop(), limit)
        try:
            yield lambda: (self._address(), key)
        finally:
            del self._episodes[key]
            session.close()

    def close(self) -> None:
        self._running.close()

    def _address(self) -> str:
        with self._lock:
            self._url = self._url or self._start()
            return self._url

    def _start(self) -> str:
        allow_descriptors(_DESCRIPTORS)
        listener = _listen(self._config.host)
        loop = asyncio.new_event_loop()
        stop = asyncio.Event()
        thread = threading.Thread(target=loop.run_until_complete, args=[self._serve(listener, stop)], daemon=True)
        thread.start()
        self._running.callback(loop.close)
        self._running.callback(thread.join)
        self._running.callback(loop.call_soon_threadsafe, stop.set)
        return f"http://{_name(self._config.host)}:{listener.getsockname()[1]}/v1"

    async def _serve(self, listener: socket.socket, stop: asyncio.Event) -> None:
        app = web.Application(client_max_size=MOST_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        await stop.wait()
        await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        try:
            episode = self._episodes.get(request.headers.get("Authorization", "").removeprefix("Bearer ").strip())
            if not episode:
                raise protocol.wrong_key()
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": MODEL}
            match request.method, request.path.rstrip("/"):
                case "POST", "/v1/chat/completions":
                    return await self._complete(episode, request)
                case "GET", "/v1/models":
                    return _json({"object": "list", "data": [model]})
                case "GET", path if path == f"/v1/models/{MODEL}":
                    return _json(model)
            raise Refusal(404, "rlmega serves POST /v1/chat/completions and GET /v1/models.")
        except Refusal as refusal:
            return _json(refusal.body, refusal.status)

    async def _complete(self, episode: _Episode, request: web.Request) -> web.StreamResponse:
        chat = protocol.read_request(await _body(request))
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # from OpenAI's own clients
        pending = await self._on_scheduler(episode, episode.session.prepare(chat, is_retry))
        try:
            return await (self._stream if chat.stream else self._send_whole)(episode, pending, request)
        except ConnectionError:
            pending.exchange.abandoned = True
            return web.Response()
        except BaseException:  # a client's leaving cancels this
            pending.exchange.abandoned = True
            raise

    async def _send_whole(self, episode: _Episode, pending: Pending, request: web.Request) -> web.StreamResponse:
        """A slow reply follows blank lines, which JSON allows. A client's time limit would else fail the long ones."""
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        response.force_close()

        async def keep_alive() -> None:
            await response.prepare(request)
            await response.write(b"\n")

        try:
            reply = await self._draw(episode, pending, keep_alive)
        except Refusal:
            if not (response.prepared and request.transport):
                raise
            request.transport.close()  # the status has gone, and the client must not take an error for a reply
            raise ConnectionError from None
        await response.prepare(request)
        await response.write_eof(json.dumps(protocol.whole_reply(reply)).encode())
        return response

    async def _stream(self, episode: _Episode, pending: Pending, request: web.Request) -> web.StreamResponse:
        """The text follows once it is whole, since only then is it known what is reasoning and what a call."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        response.force_close()
        head = protocol.header("chat.completion.chunk")
        await response.prepare(request)
        await response.write(_events([protocol.chunk(head, {"role": "assistant", "content": ""})]))
        try:
            reply = await self._draw(episode, pending, lambda: response.write(b": waiting\n\n"))
            events = _events(protocol.chunks(head, reply, pending.request.stream_usage))
        except Refusal as refusal:
            pending.exchange.abandoned = True
            events = _events([refusal.body])
        await response.write_eof(events + b"data: [DONE]\n\n")
        return response

    async def _draw(self, episode: _Episode, pending: Pending, keep_alive: Callable[[], Awaitable[None]]) -> ChatReply:
        drawing = asyncio.create_task(self._on_scheduler(episode, episode.session.complete(pending)))
        try:
            while not (await asyncio.wait([drawing], timeout=_KEEP_ALIVE_S))[0]:
                await keep_alive()
            return drawing.result()
        finally:
            drawing.cancel()

    async def _on_scheduler(self, episode: _Episode, work: Coroutine[Any, Any, T]) -> T:
        arrival = time.monotonic()
        future = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, episode.loop))
        try:
            while not (await asyncio.wait([future], timeout=_POLL_S))[0]:
                began = episode.limit.step_began if episode.limit else None
                if began and began < arrival < time.monotonic() - self._patience:
                    self._patience = _POLL_S  # the other episodes will do the same
                    raise Refusal(
                        400,
                        "The rollout function is `async` and waits for this reply without `await`, which stops all "
                        "generation. Use an async client, or make the function a plain `def`.",
                    )
            return future.result()
        finally:
            future.cancel()


def _name(host: str) -> str:
    """As clients reach it."""
    if host in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host


def _listen(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)


async def _body(request: web.Request) -> bytes:
    too_large = Refusal(413, f"The body is over the limit of {MOST_BODY_BYTES // 2**20} MiB.")
    if (request.content_length or 0) > MOST_BODY_BYTES:
        raise too_large
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None


def _json(body: dict[str, Any], status: int = 200) -> web.Response:
    """The connection closes after it, so that a client which nobody closes holds no socket here."""
    response = web.json_response(body, status=status)
    response.force_close()
    return response


def _events(items: Iterable[dict[str, Any]]) -> bytes:
    return "".join(f"data: {json.dumps(item)}\n\n" for item in items).encode()
