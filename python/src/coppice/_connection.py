"""HTTP to one server, and which failures are ridden out."""

import asyncio
import itertools
import json
import os
import random
import socket
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import httpx

from ._runtime import PerProcess, on_own_loop
from .errors import ApiError, BadRequest, CoppiceError

PASSING_STATUSES = frozenset({0, 429, 502, 503, 504})
_CALLERS_STATUSES = frozenset({400, 401, 403, 404, 413})
POLL_SECONDS = 30
_UNDER_WAY_SECONDS = 60
"""Longer than a connection may take to open."""

Content = str | Callable[[], AsyncIterator[bytes]] | None


def _new_client() -> httpx.AsyncClient:
    # A step may last for hours, so only TCP's probes can tell that its server has gone.
    probes = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
    if hasattr(socket, "TCP_KEEPIDLE"):
        probes += [(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30), (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)]
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=32)
    transport = httpx.AsyncHTTPTransport(limits=limits, socket_options=probes)
    return httpx.AsyncClient(transport=transport, timeout=httpx.Timeout(None, connect=30))


_client = PerProcess(_new_client)
_urls_that_answered: set[str] = set()
"""Shared, since some frameworks make a client for each group."""


def _as_list(value: Any) -> Any:
    """Token ids and logprobs often come as arrays or tensors."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A value of the type {type(value).__name__} cannot be sent as JSON")


def encode(body: object) -> str:
    return json.dumps(body, separators=(",", ":"), allow_nan=False, default=_as_list)


def _refusal(response: httpx.Response) -> ApiError:
    try:
        body = response.json()
    except ValueError:
        body = None
    kind = BadRequest if response.status_code in _CALLERS_STATUSES else ApiError
    return kind(response.status_code, body if isinstance(body, dict) else {})


class Connection:
    def __init__(self, url: str | None, api_key: str | None, patience_seconds: float) -> None:
        url, api_key = url or os.environ.get("E2B_API_URL"), api_key or os.environ.get("E2B_API_KEY")
        if not url or not api_key:
            raise CoppiceError(
                "Give a url and an api_key, or set E2B_API_URL and E2B_API_KEY; `coppice env` prints them"
            )
        if not url.startswith(("http://", "https://")):
            raise CoppiceError(f"The url must start with http:// or https://, and {url!r} does not")
        if not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise CoppiceError("The api_key must be printable ASCII, with no space or line end around it")
        self.url = url.rstrip("/")
        self.api_key = api_key
        self._patience_seconds = patience_seconds

    def impatient(self) -> "Connection":
        return Connection(self.url, self.api_key, patience_seconds=0)

    async def _send_once(self, method: str, path: str, content: Content, headers: Mapping[str, str]) -> httpx.Response:
        try:
            response = await _client.get().request(
                method,
                f"{self.url}/coppice/v1{path}",
                content=content() if callable(content) else content,
                headers={"x-api-key": self.api_key, **headers},
            )
        except httpx.TransportError as cause:
            advice = "Start Coppice with `coppice up`, or set E2B_API_URL."
            raise ApiError(0, {"message": f"Nothing answers at {self.url} ({cause!r}). {advice}"}) from cause
        _urls_that_answered.add(self.url)
        if not response.is_success:
            raise _refusal(response)
        return response

    @on_own_loop
    async def send(self, method: str, path: str, content: Content, headers: Mapping[str, str]) -> httpx.Response:
        """For what is safe to repeat. A server that has never answered is not waited for: its address may be wrong."""
        deadline = None
        attempts = itertools.count()
        while True:
            began = time.monotonic()
            try:
                return await self._send_once(method, path, content, headers)
            except ApiError as error:
                now = time.monotonic()
                # A call that was long under way has met a new outage, and not the last one again.
                if deadline is None or (error.status == 0 and now - began > _UNDER_WAY_SECONDS):
                    deadline = now + self._patience_seconds
                if error.status not in PASSING_STATUSES or self.url not in _urls_that_answered or now >= deadline:
                    raise
            await asyncio.sleep(min(5, 0.1 * 2 ** min(next(attempts), 6)) * random.SystemRandom().uniform(0.5, 1))

    async def call(self, method: str, path: str, body: object = None, *, creates: bool = False) -> Any:
        """A call that `creates` something gets a key, so that a repeat creates no more."""
        headers = {"content-type": "application/json"} if body is not None else {}
        if creates:
            headers["idempotency-key"] = str(uuid.uuid4())
        return (await self.send(method, path, None if body is None else encode(body), headers)).json()

    async def all_pages(self, path: str) -> list[Any]:
        items: list[Any] = []
        query = ""
        while True:
            response = await self.send("GET", path + query, None, {})
            items += response.json()
            if "x-next-token" not in response.headers:
                return items
            query = f"?nextToken={response.headers['x-next-token']}"
