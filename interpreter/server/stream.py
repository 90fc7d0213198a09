"""A run's answer: one JSON object a line."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from . import limits
from .events import Event, error

# Some versions of the Python SDK time each read.
KEEPALIVE_SECONDS = 5


def _line_of(event: Event) -> bytes:
    # In ASCII, since the Python SDK also ends a line at U+2028 and its like.
    text = json.dumps(event)
    if len(text) > limits.LINE_BYTES:
        problem = f"One {event['type']} has {len(text)} bytes, and the limit is {limits.LINE_BYTES}; write it to a file"
        text = json.dumps(error("OutputTooLarge", problem))
    return f"{text}\n".encode()


class Stream:
    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._writing = asyncio.Lock()
        self.response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})

    @property
    def is_abandoned(self) -> bool:
        transport = self._request.transport
        return transport is None or transport.is_closing()

    async def send(self, event: Event) -> None:
        """Waits for a slow caller, and does nothing for one that has left."""
        async with self._writing:
            with suppress(ConnectionError):
                await self.response.write(_line_of(event))

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEPALIVE_SECONDS)
            # Cancelling a write would also cancel the next one's wait for the caller.
            await asyncio.shield(self.send({"type": "keepalive"}))

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        await self.response.prepare(self._request)
        keeping = asyncio.create_task(self._keep_alive())
        try:
            yield
        finally:
            keeping.cancel()
        await self.send({"type": "end_of_execution"})
