"""An OpenEnv server for a set of tasks: `python -m coppice.openenv my-tasks`."""

import argparse
import random
from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import uvicorn
from fastapi import FastAPI
from openenv.core import env_server
from pydantic import Field

from . import BASH_TOOL_DESCRIPTION, Coppice, CoppiceError, Episode, ResetOptions, Starts, Task

MAX_SESSIONS = 64
MAX_STEPS = 100


class Action(env_server.Action):
    command: str | None = Field(default=None, description=BASH_TOOL_DESCRIPTION)
    submit: bool = Field(default=False, description="Grades and ends the episode, after the command if there is one.")


class Observation(env_server.Observation):
    text: str = Field(description="The instruction at first, and then what the command gave.")
    outcome: str | None = None
    rewards: dict[str, float] | None = None


class State(env_server.State):
    task: str | None = None


class Environment(env_server.Environment[Action, Observation, State]):
    """One session. The reward comes with `done`; where there is none, that step fails with the cause."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, tasks: Sequence[Task], starts: Starts, max_steps: int = MAX_STEPS) -> None:
        super().__init__()
        self._tasks = tasks
        self._starts = starts
        self._max_steps = max_steps
        self._episode: Episode | None = None
        self._state = State()

    def reset(
        self, seed: int | None = None, episode_id: str | None = None, task: str | None = None, **unknown: Any
    ) -> Observation:
        """`task` is a task's name or id. Without it, `seed` counts through the tasks; without both, chance picks."""
        if unknown:
            raise ValueError(f"reset takes task and seed, and not {', '.join(unknown)}")
        chosen = self._choose(task, seed)
        self.close()
        [self._episode] = self._starts.fork(chosen)
        self._state = State(episode_id=self._episode.episode_id, task=chosen.name)
        return Observation(text=self._episode.instruction)

    def _choose(self, name: str | None, seed: int | None) -> Task:
        if name is None:
            return random.choice(self._tasks) if seed is None else self._tasks[seed % len(self._tasks)]
        for task in self._tasks:
            if name in (task.name, task.task_id):
                return task
        raise ValueError(f"This server has no task {name!r}")

    def step(self, action: Action, timeout_s: float | None = None, **_: Any) -> Observation:
        if not self._episode:
            raise ValueError("No episode is open: reset first, over the WebSocket")
        if action.command is None and not action.submit:
            raise ValueError("An action needs a command, or submit")
        try:
            text = "" if action.command is None else self._episode.observe(action.command, timeout_seconds=timeout_s)
            self._state.step_count += 1
            if not action.submit and self._state.step_count < self._max_steps:
                return Observation(text=text)
            grade = self._episode.grade()
        except CoppiceError:
            self.close()
            raise
        self.close()
        # Clients read a missing reward as 0.
        reward = grade.require_reward()
        return Observation(text=text, done=True, reward=reward, outcome=grade.outcome, rewards=grade.rewards)

    @property
    def state(self) -> State:
        return self._state

    def close(self) -> None:
        episode, self._episode = self._episode, None
        if episode:
            episode.close()

    def list_splits(self) -> list[str]:
        return ["train"]

    def list_tasks(self, split: str) -> list[dict[str, str]]:
        """Each is what `reset` takes."""
        return [{"task": task.name} for task in self._tasks if split in self.list_splits()]

    def num_tasks(self, split: str) -> int:
        return len(self.list_tasks(split))

    def get_task(self, split: str, index: int) -> dict[str, str]:
        return self.list_tasks(split)[index]

    def get_task_range(self, split: str, start: int | None = None, stop: int | None = None) -> list[dict[str, str]]:
        return self.list_tasks(split)[start:stop]


def create_app(
    coppice: Coppice, tasks: Sequence[Task], *, max_sessions: int = MAX_SESSIONS, **options: Unpack[ResetOptions]
) -> FastAPI:
    """`options` are those of each episode. One that reaches `max_steps` is graded."""
    if not tasks:
        raise ValueError("There are no tasks to serve")
    max_steps = options["max_steps"] = options.get("max_steps") or MAX_STEPS
    starts = coppice.starts(on_loss="replay", **options)
    app: FastAPI = env_server.create_app(
        partial(Environment, tasks, starts, max_steps),
        Action,
        Observation,
        env_name="coppice",
        max_concurrent_envs=max_sessions,
        state_cls=State,
    )
    # uvicorn ends by raising the signal again, so nothing runs at exit.
    app.router.on_shutdown.append(starts.aio.close)
    return app


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number, 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m coppice.openenv", description="Serves tasks to OpenEnv's clients.")
    parser.add_argument("tasks", help="a Harbor task's folder, a folder of those, or a JSON Lines file")
    parser.add_argument("--host", default="127.0.0.1", help="the server asks for no key (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    parser.add_argument("--max-sessions", type=_count, default=MAX_SESSIONS, help="at once (default: %(default)s)")
    parser.add_argument("--max-steps", type=_count, default=MAX_STEPS, help="of an episode (default: %(default)s)")
    flags = parser.parse_args()
    try:
        coppice = Coppice()
        tasks = coppice.add_tasks(flags.tasks)
    except (CoppiceError, OSError) as error:
        parser.exit(1, f"{error}\n")
    app = create_app(coppice, tasks, max_sessions=flags.max_sessions, max_steps=flags.max_steps)
    uvicorn.run(app, host=flags.host, port=flags.port)


if __name__ == "__main__":
    main()
