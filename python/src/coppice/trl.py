"""A data set and environments for TRL's `GRPOTrainer`."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any, Unpack

from datasets.arrow_dataset import Dataset

from ._runtime import on_own_loop, run, spawn
from .blocking import Coppice
from .episode import AsyncEpisode, close_all
from .errors import BadRequest, CoppiceError
from .models import Task
from .options import BASH_TOOL_DESCRIPTION, ResetOptions
from .starts import AsyncStarts

_UNAVAILABLE = "[The sandbox is unavailable.]"
_log = logging.getLogger("coppice")


def dataset(tasks: Iterable[Task], system_prompt: str | None = None) -> Dataset:
    """A row for each task that `add_tasks` gave, with the columns `prompt`, `task_id` and `task_name`."""
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    rows = []
    for task in tasks:
        if not isinstance(task, Task):
            raise TypeError(f"dataset takes the tasks that add_tasks gives, and not a {type(task).__name__}")
        prompt = [*system, {"role": "user", "content": task.instruction}]
        rows.append({"prompt": prompt, "task_id": task.task_id, "task_name": task.name})
    if not rows:
        raise ValueError("dataset needs at least one task")
    return Dataset.from_list(rows)


class _Attempt:
    """One episode, from its fork to its grade. It lives on the package's loop."""

    def __init__(self, starts: AsyncStarts, task_id: str) -> None:
        self.episode: AsyncEpisode | None = None
        self._task_id = task_id
        self._failure: Exception | None = None
        self._turns = asyncio.Lock()
        self._forking = spawn(self._fork(starts))
        self._grading: asyncio.Task[float | None] | None = None

    async def _fork(self, starts: AsyncStarts) -> None:
        try:
            [self.episode] = await starts.fork(self._task_id)
        except BadRequest:
            # A wrong option or id fails every time, so it stops the training.
            raise
        except CoppiceError as error:
            self._failure = error

    async def observe(self, command: str) -> str:
        # TRL sends all the calls of a turn at once, and the model means them to run in order.
        async with self._turns:
            await asyncio.wait([self._forking])
            if self._failure or not self.episode:
                return _UNAVAILABLE
            try:
                return await self.episode.observe(command)
            except Exception as error:
                # TRL would show it to the model, and then reward what the model made of it.
                self._failure = error
                return _UNAVAILABLE

    def grade(self) -> asyncio.Task[float | None]:
        self._grading = self._grading or spawn(self._grade())
        return self._grading

    async def _grade(self) -> float | None:
        await self._forking
        try:
            if self.episode and not self._failure:
                return (await self.episode.grade()).require_reward()
        except CoppiceError as error:
            self._failure = error
        finally:
            await self.close()
        name = f"Episode {self.episode.episode_id}" if self.episode else "An episode"
        _log.warning("%s of task %s is left out of training: %r", name, self._task_id, self._failure)
        return None

    async def close(self) -> None:
        await asyncio.wait([self._forking])
        await close_all([self.episode] if self.episode else [])


class CoppiceEnvironment:
    """One place in a batch. TRL offers each public method but `reset` and `get_reward` to the model."""

    def __init__(self, starts: AsyncStarts, ungraded: set[_Attempt]) -> None:
        self._starts = starts
        self._ungraded = ungraded
        self._attempt: _Attempt | None = None

    @property
    def episode_id(self) -> str | None:
        """Of the episode since the last reset, once it has been forked."""
        return self._attempt.episode.episode_id if self._attempt and self._attempt.episode else None

    def reset(self, **row: Any) -> None:
        """TRL resets in turn, so this only begins the fork, which goes on while the model generates."""
        if not isinstance(row.get("task_id"), str):
            raise ValueError("Each row needs a task_id, as coppice.trl.dataset gives it")
        run(self._reset(row["task_id"]))

    async def _reset(self, task_id: str) -> None:
        if self._attempt and self._attempt in self._ungraded:
            self._ungraded.remove(self._attempt)
            await self._attempt.close()
        self._attempt = _Attempt(self._starts, task_id)
        self._ungraded.add(self._attempt)

    @on_own_loop
    async def bash(self, command: str) -> str:
        if not isinstance(command, str):
            raise TypeError("command must be a string")
        return await self._require_attempt().observe(command)

    bash.__doc__ = f"{BASH_TOOL_DESCRIPTION}\n\nArgs:\n    command: The command."

    def get_reward(self) -> float | None:
        """The verifier's reward, or None if it or the cluster failed. Asking again gives the same."""
        return run(self._get_reward())

    async def _get_reward(self) -> float | None:
        # TRL asks in turn, but only once the whole batch has finished. So the first to be asked starts every grading.
        while self._ungraded:
            self._ungraded.pop().grade()
        return await asyncio.shield(self._require_attempt().grade())

    def _require_attempt(self) -> _Attempt:
        if not self._attempt:
            raise RuntimeError("The environment has not been reset")
        return self._attempt


class EnvironmentFactory:
    """The `environment_factory` of one trainer. It takes the options of `Coppice.starts`."""

    def __init__(self, coppice: Coppice, *, max_kept: int = 64, **options: Unpack[ResetOptions]) -> None:
        self._starts = coppice.aio.starts(max_kept=max_kept, on_loss="replay", **options)
        self._ungraded: set[_Attempt] = set()

    def __call__(self) -> CoppiceEnvironment:
        return CoppiceEnvironment(self._starts, self._ungraded)

    def close(self) -> None:
        """Frees the kept set-ups and any ungraded episode now, as the process's exit would."""
        run(self._close())

    async def _close(self) -> None:
        attempts = list(self._ungraded)
        self._ungraded.clear()
        await asyncio.gather(*(attempt.close() for attempt in attempts))
        await self._starts.close()
