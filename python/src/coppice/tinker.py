"""Groups and data sets for tinker_cookbook. A group's members fork from one set-up."""

import asyncio
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import chz
from tinker_cookbook.exceptions import AllTrajectoriesFailedError
from tinker_cookbook.model_info import get_recommended_renderer_name
from tinker_cookbook.renderers import Message, Renderer, get_renderer
from tinker_cookbook.rl import types
from tinker_cookbook.rl.rollout_presets import RolloutConfig
from tinker_cookbook.rl.rollout_strategy import MinViableGroup, RolloutStrategy
from tinker_cookbook.tokenizer_utils import get_tokenizer
from tinker_cookbook.tool_use import ToolResult, build_agent_tool_env, simple_tool_result, tool

from . import (
    BASH_TOOL_DESCRIPTION,
    AsyncCoppice,
    AsyncEpisode,
    AsyncStarts,
    BadRequest,
    CoppiceError,
    ResetOptions,
    TaskLike,
)
from .episode import close_all


class _Member:
    def __init__(self, episode: AsyncEpisode) -> None:
        self._episode = episode
        self._fault: CoppiceError | None = None

    async def bash(self, command: str) -> ToolResult:
        try:
            return simple_tool_result(await self._episode.observe(command))
        except CoppiceError as fault:
            # The cookbook would only show it to the model, and go on to a reward.
            self._fault = fault
            return simple_tool_result(str(fault), should_stop=True)

    bash.__doc__ = BASH_TOOL_DESCRIPTION

    async def reward(self, _history: list[Message]) -> tuple[float, dict[str, float]]:
        async with self._episode:
            if self._fault:
                raise self._fault
            grade = await self._episode.grade()
        return grade.require_reward(), {f"outcome/{grade.outcome}": 1.0}


@dataclass
class EnvGroupBuilder(types.EnvGroupBuilder):
    """One group of attempts at `task`. It holds nothing live before `make_envs`, or after `cleanup`."""

    task: TaskLike
    model_name: str
    group_size: int
    renderer_name: str | None = None
    system_prompt: str = ""
    max_turns: int = 10
    max_trajectory_tokens: int = 32 * 1024
    episode: ResetOptions = field(default_factory=ResetOptions)
    _live: tuple[AsyncStarts, list[AsyncEpisode]] | None = field(default=None, init=False, repr=False)

    async def make_envs(self) -> Sequence[types.Env]:
        renderer_name = self.renderer_name or get_recommended_renderer_name(self.model_name)
        renderer = get_renderer(renderer_name, get_tokenizer(self.model_name))
        # A strategy that retries a member calls this again.
        self._live = self._live or (AsyncCoppice().starts(on_loss="replay", **self.episode), [])
        starts, members = self._live
        try:
            episodes = await starts.fork(self.task, self.group_size)
        except BadRequest:
            raise
        except CoppiceError as error:
            # The cookbook logs this one, skips the group, and trains on.
            raise AllTrajectoriesFailedError(f"The group could not start: {error}") from error
        members += episodes
        return [self._env_of(episode, renderer) for episode in episodes]

    def _env_of(self, episode: AsyncEpisode, renderer: Renderer) -> types.Env:
        member = _Member(episode)
        bash = tool(member.bash)
        prefix = renderer.create_conversation_prefix_with_tools([bash.to_spec()], self.system_prompt)
        return build_agent_tool_env(
            renderer,
            [bash],
            [*prefix, Message(role="user", content=episode.instruction)],
            member.reward,
            rollout_config=RolloutConfig(tool_execution="sequential"),
            max_turns=self.max_turns,
            max_trajectory_tokens=self.max_trajectory_tokens,
        )

    def rollout_strategy(self) -> RolloutStrategy:
        """Leaves out a member with no reward, and a group in which no two are left to compare."""
        return MinViableGroup(min_successful=min(2, self.group_size), max_retries=0)

    async def cleanup(self) -> None:
        if self._live:
            (starts, members), self._live = self._live, None
            await asyncio.gather(starts.close(), close_all(members))

    def logging_tags(self) -> list[str]:
        return ["coppice"]


@dataclass
class Dataset(types.RLDataset):
    tasks: Sequence[TaskLike]
    groups_per_batch: int
    group_of: Callable[[TaskLike], EnvGroupBuilder]

    def get_batch(self, index: int) -> Sequence[EnvGroupBuilder]:
        first = index * self.groups_per_batch
        return [self.group_of(task) for task in self.tasks[first : first + self.groups_per_batch]]

    def __len__(self) -> int:
        return math.ceil(len(self.tasks) / self.groups_per_batch)


@chz.chz
class DatasetBuilder(types.RLDatasetBuilder):
    """`tasks` and `test_tasks` are what `add_tasks` takes. `seed` shuffles the first; each test task is tried once."""

    tasks: str
    model_name: str
    groups_per_batch: int = chz.field(validator=chz.validators.gt(0))
    group_size: int = chz.field(validator=chz.validators.gt(0))
    test_tasks: str | None = None
    seed: int = 0
    renderer_name: str | None = None
    system_prompt: str = EnvGroupBuilder.system_prompt
    max_turns: int = EnvGroupBuilder.max_turns
    max_trajectory_tokens: int = EnvGroupBuilder.max_trajectory_tokens
    episode: ResetOptions = chz.field(default_factory=ResetOptions)

    async def __call__(self) -> tuple[Dataset, Dataset | None]:
        train = await self._dataset_of(self.tasks, self.group_size)
        return train, await self._dataset_of(self.test_tasks, 1) if self.test_tasks else None

    async def _dataset_of(self, source: str, group_size: int) -> Dataset:
        tasks = await AsyncCoppice().add_tasks(source)
        random.Random(self.seed).shuffle(tasks)
        group_of = partial(
            EnvGroupBuilder,
            model_name=self.model_name,
            group_size=group_size,
            renderer_name=self.renderer_name,
            system_prompt=self.system_prompt,
            max_turns=self.max_turns,
            max_trajectory_tokens=self.max_trajectory_tokens,
            episode=self.episode,
        )
        return Dataset(tasks, self.groups_per_batch, group_of)
