"""Set-ups that are kept, so that a group's members fork from one."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self

from ._connection import encode
from ._runtime import PerProcess, on_own_loop, spawn, undo_if_cancelled
from .episode import AsyncEpisode, close_all
from .errors import ApiError, CoppiceError
from .options import OnLoss, TaskLike, task_of


@dataclass
class _Start:
    opening: asyncio.Task[AsyncEpisode]
    forks: int = 0
    """How many are under way."""

    async def close(self) -> None:
        await asyncio.wait([self.opening])
        if not self.opening.exception():
            await close_all([self.opening.result()])


class AsyncStarts:
    """Keeps the `max_kept` set-ups that were used last, and any that is being forked. Each process keeps its own."""

    def __init__(
        self, reset: Callable[[TaskLike], Coroutine[Any, Any, AsyncEpisode]], on_loss: OnLoss, max_kept: int
    ) -> None:
        if max_kept < 0:
            raise ValueError("max_kept must be 0 or more")
        self._reset = reset
        self._on_loss = on_loss
        self._max_kept = max_kept
        self._kept = PerProcess(dict[str, _Start])

    @on_own_loop
    async def fork(self, task: TaskLike, count: int = 1) -> list[AsyncEpisode]:
        """Episodes that all begin from one set-up of the task. They are the caller's to close."""
        return await undo_if_cancelled(self._fork(task_of(task), count), close_all)

    async def _fork(self, task: TaskLike, count: int, *, may_set_up_again: bool = True) -> list[AsyncEpisode]:
        kept, key = self._kept.get(), json.dumps(json.loads(encode(task)), sort_keys=True)
        # The newest use comes last.
        start = kept[key] = kept.pop(key) if key in kept else _Start(spawn(self._reset(task)))
        start.forks += 1
        try:
            # From the set-up's own checkpoint, so that members begin alike whenever they are asked for.
            return await (await start.opening)._branch({"count": count, "from_checkpoint": True}, self._on_loss)
        except Exception as error:
            has_failed = start.opening.exception() is not None
            is_gone = not has_failed and await _has_ended(start.opening.result(), error)
            if (has_failed or is_gone) and kept.get(key) is start:
                del kept[key]
            if not (is_gone and may_set_up_again):
                raise
        finally:
            start.forks -= 1
            await self._release(key, start)
        return await self._fork(task, count, may_set_up_again=False)

    async def _release(self, key: str, start: _Start) -> None:
        kept = self._kept.get()
        dropped = [start] if not start.forks and kept.get(key) is not start else []
        idle = [each for each in kept if not kept[each].forks]
        dropped += [kept.pop(each) for each in idle[: max(0, len(kept) - self._max_kept)]]
        await asyncio.gather(*(each.close() for each in dropped))

    @on_own_loop
    async def close(self) -> None:
        """Frees the set-ups, each once its forks are made. Their members go on, and a later fork sets up again."""
        kept = self._kept.get()
        idle = [start for start in kept.values() if not start.forks]
        kept.clear()
        await asyncio.gather(*(start.close() for start in idle))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _has_ended(start: AsyncEpisode, error: Exception) -> bool:
    """It may have been closed, abandoned, or lost too often."""
    if isinstance(error, ApiError) and error.status != 500:
        return error.status in (404, 409)
    return isinstance(error, CoppiceError) and (await start.describe()).ended_at is not None
