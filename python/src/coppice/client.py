"""The client of tasks, episodes and rollouts. For sandboxes themselves, use E2B's SDK."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Unpack, get_args

from ._connection import Connection
from ._runtime import on_own_loop, undo_if_cancelled
from ._task_sets import TaskSource, add_tasks
from .episode import AsyncEpisode, episode_path
from .models import RolloutView, Task
from .options import ABANDON_SECONDS, OnLoss, ResetOptions, RolloutOptions, TaskLike, TaskOptions, request_of, task_of
from .rollout import AsyncRollout
from .starts import AsyncStarts


def _checked(on_loss: OnLoss) -> OnLoss:
    if on_loss not in get_args(OnLoss):
        raise ValueError(f"on_loss must be 'raise' or 'replay', and not {on_loss!r}")
    return on_loss


class AsyncCoppice:
    """`url` and `api_key` are by default E2B_API_URL and E2B_API_KEY.

    Calls ride out a server that is down or full for `patience_seconds`. There is nothing to close.
    """

    def __init__(self, url: str | None = None, api_key: str | None = None, *, patience_seconds: float = 300) -> None:
        self._api = Connection(url, api_key, patience_seconds)

    @property
    def url(self) -> str:
        return self._api.url

    @property
    def api_key(self) -> str:
        return self._api.api_key

    @on_own_loop
    async def add_tasks(self, source: TaskSource, **options: Unpack[TaskOptions]) -> list[Task]:
        """From a Harbor task's folder, a folder of those, a JSON Lines file, or a list of light tasks."""
        return await add_tasks(self._api, source, options)

    @on_own_loop
    async def reset(
        self,
        task: TaskLike,
        *,
        on_loss: OnLoss = "raise",
        policy: Mapping[str, Any] | None = None,
        **options: Unpack[ResetOptions],
    ) -> AsyncEpisode:
        """Starts an episode, and returns once its task is set up. With a `policy` it drives and grades itself."""
        request = request_of({**options, "policy": policy, "task": task_of(task)})
        _checked(on_loss)

        async def start() -> AsyncEpisode:
            answer = await self._api.call("POST", "/episodes", request, creates=True)
            return AsyncEpisode._of(self._api, answer, on_loss, is_new=True)

        return await undo_if_cancelled(start(), AsyncEpisode.close)

    async def episode(self, episode_id: str, *, on_loss: OnLoss = "raise") -> AsyncEpisode:
        """An episode by its id, open or ended. It is not closed at exit."""
        answer = await self._api.call("GET", episode_path(episode_id))
        return AsyncEpisode._of(self._api, answer, _checked(on_loss), is_new=False)

    def starts(self, *, max_kept: int = 64, on_loss: OnLoss = "raise", **options: Unpack[ResetOptions]) -> AsyncStarts:
        """Set-ups to fork groups from. Members get these options, and by default are abandoned after an hour."""
        if "policy" in options:
            raise TypeError("A start takes no policy. For groups that a policy drives, use start_rollout")
        options.setdefault("abandon_seconds", ABANDON_SECONDS)
        # A start takes no steps, so its loss costs nothing.
        reset = functools.partial(self.reset, on_loss="replay", **options)
        return AsyncStarts(reset, _checked(on_loss), max_kept)

    async def start_rollout(
        self, tasks: Iterable[TaskLike], policy: Mapping[str, Any], **options: Unpack[RolloutOptions]
    ) -> AsyncRollout:
        """Runs a group of episodes of each task on the server, where it outlives this process."""
        if isinstance(tasks, str | Task | Mapping):
            raise TypeError("tasks must be a list of tasks, and not one task")
        request = request_of({**options, "policy": policy, "tasks": [task_of(task) for task in tasks]})
        view = RolloutView.model_validate(await self._api.call("POST", "/rollouts", request, creates=True))
        return self.rollout(view.rollout_id)

    def rollout(self, rollout_id: str) -> AsyncRollout:
        """A rollout by its id."""
        return AsyncRollout(self._api, rollout_id)

    async def rollouts(self) -> list[RolloutView]:
        """Newest first."""
        return [RolloutView.model_validate(each) for each in await self._api.all_pages("/rollouts")]
