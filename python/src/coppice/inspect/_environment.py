"""When sandboxes are made and freed. All samples and epochs with one config fork from one start."""

import functools
import logging
from dataclasses import dataclass, field
from typing import Any

import anyio
from e2b import AsyncSandbox
from inspect_ai.util import SandboxEnvironment, SandboxEnvironmentConfigType, sandboxenv

from .. import AsyncCoppice, AsyncEpisode, AsyncStarts
from ..episode import close_all
from ._config import Config, add_task, config_of
from ._sandbox import Sandbox

_MAX_SANDBOXES = 32
_MAX_STARTS = 16


@dataclass
class _Run:
    coppice: AsyncCoppice
    starts: AsyncStarts
    task_ids: dict[Config, str] = field(default_factory=dict)
    episodes: set[AsyncEpisode] = field(default_factory=set)


@functools.cache
def _run() -> _Run:
    coppice = AsyncCoppice()
    # As in a container, a background job runs on while the model thinks.
    return _Run(coppice, coppice.starts(max_kept=_MAX_STARTS, idle_seconds=0))


@sandboxenv(name="coppice")
class Environment(Sandbox):
    @classmethod
    def config_files(cls) -> list[str]:
        """A Compose file is found so that it is refused, and the task does not run in the wrong image."""
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Config:
        return Config.model_validate(config)

    @classmethod
    def default_concurrency(cls) -> int:
        return _MAX_SANDBOXES

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        run, settings = _run(), config_of(config)
        run.task_ids[settings] = await add_task(run.coppice, settings)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        run = _run()
        [episode] = await run.starts.fork(run.task_ids[config_of(config)])
        try:
            url, api_key = run.coppice.url, run.coppice.api_key
            sandbox = await AsyncSandbox.connect(str(episode.sandbox_id), api_url=url, sandbox_url=url, api_key=api_key)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await close_all([episode])
            raise
        run.episodes.add(episode)
        return {"default": cls(run.coppice, episode, sandbox)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        episodes = [environment.as_type(cls).episode for environment in environments.values()]
        await close_all(episodes)
        _run().episodes.difference_update(episodes)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        """Inspect calls this once all of a run's tasks have ended."""
        run = _run()
        _run.cache_clear()
        await run.starts.close()
        if cleanup:
            await close_all(list(run.episodes))
            return
        for episode in run.episodes:
            episode.detach()
            logging.getLogger("coppice").warning(
                "Kept sandbox %s until it has been unused for an hour. To free it: inspect sandbox cleanup coppice %s",
                episode.sandbox_id,
                episode.episode_id,
            )

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        if id is None:
            raise ValueError("Name the episode to close, since others may be using this cluster")
        await (await AsyncCoppice().episode(id)).close()
