"""The episodes that this process made and has not closed. They are closed when it exits."""

import asyncio
import atexit
import contextlib
import logging

from ._connection import Connection
from ._runtime import PerProcess, run
from .errors import ApiError

_EXIT_SECONDS = 30
_CLOSED_AT_ONCE = 32

open_episodes = PerProcess(dict[str, Connection])


async def _close_all() -> None:
    slots = asyncio.Semaphore(_CLOSED_AT_ONCE)

    async def close(episode_id: str, api: Connection) -> None:
        async with slots:
            with contextlib.suppress(ApiError):
                await api.impatient().call("DELETE", f"/episodes/{episode_id}")
                open_episodes.get().pop(episode_id, None)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_EXIT_SECONDS):
            await asyncio.gather(*(close(*entry) for entry in list(open_episodes.get().items())))


@atexit.register
def _close_at_exit() -> None:
    if open_episodes.get():
        run(_close_all())
    if left := list(open_episodes.get()):
        logging.getLogger("coppice").warning("%d episode(s) could not be closed: %s", len(left), ", ".join(left[:10]))
