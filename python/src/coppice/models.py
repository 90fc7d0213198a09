"""What the server answers. Fields that a newer server adds are ignored, and states and outcomes are plain text."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from .errors import NoReward


class Model(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, frozen=True)


class Task(Model):
    task_id: str
    name: str
    instruction: str


class StepResult(Model):
    index: int
    command: str | None
    output: str
    exit_code: int
    timed_out: bool
    omitted_bytes: int
    duration_ms: float

    @property
    def text(self) -> str:
        """As a model reads it, and as the trajectory has it: the output, and a note if the command failed."""
        if not self.timed_out and self.exit_code == 0:
            return self.output
        note = "[timed out]" if self.timed_out else f"[exit code {self.exit_code}]"
        return f"{self.output}\n{note}" if self.output and not self.output.endswith("\n") else self.output + note


class SubtaskGrade(Model):
    name: str
    outcome: str
    reward: float | None
    rewards: dict[str, float] | None
    warning: str | None = None


class Subtask(Model):
    name: str
    from_step: int
    from_agent_ms: float
    grade: SubtaskGrade | None


class Grade(Model):
    step: int
    outcome: str
    reward: float | None
    """None is the verifier's or the cluster's fault. It says nothing of the policy, and is not 0."""
    rewards: dict[str, float] | None
    error: str | None
    warning: str | None = None
    output: str | None = None
    output_id: str | None = None
    corrected_task_id: str | None = None
    subtasks: list[SubtaskGrade] = []

    def require_reward(self) -> float:
        """For a trainer that has no way to leave an episode out."""
        if self.reward is None:
            raise NoReward(f"The episode has no reward ({self.outcome}): {self.error}")
        return self.reward


class Advanced(Model):
    """It has either the next subtask's `instruction`, or the whole episode's `grade`."""

    ended: SubtaskGrade | None
    instruction: str | None
    grade: Grade | None


class EarlierGrade(Grade):
    regrade_id: str
    replaced_at: datetime


class Timings(Model):
    setup_ms: float
    agent_ms: float
    grade_ms: float
    total_ms: float


class Parent(Model):
    episode_id: str
    step: int


class EpisodeView(Model):
    episode_id: str
    team: str | None = None
    state: str
    task: str
    task_id: str
    rollout_id: str | None
    sandbox_id: str | None
    parent: Parent | None
    root_id: str
    generation: int
    next_index: int
    checkpoints: list[int]
    subtasks: list[Subtask] = []
    grade: Grade | None
    earlier_grades: list[EarlierGrade] = []
    kept_until: datetime | None = None
    reason: str | None
    policy: str | None = None
    warning: str | None = None
    timings: Timings
    created_at: datetime
    ended_at: datetime | None


class Progress(Model):
    total: int
    finished: int
    running: int
    awaiting_group: int = 0
    setting_up: int
    building: int = 0
    groups_finished: int
    retries: int
    outcomes: dict[str, int]
    mean_reward: float | None


class RolloutView(Model):
    rollout_id: str
    team: str | None = None
    name: str | None
    state: str
    policy: str
    weights_version: str | None = None
    task_count: int
    group_size: int
    concurrency: int
    keep: str | None = None
    retry_of: str | None = None
    regraded_at: datetime | None = None
    progress: Progress
    error: str | None = None
    warning: str | None = None
    created_at: datetime
    ended_at: datetime | None


class BranchPoint(Model):
    episode: str
    step: int


class Node(BranchPoint):
    leaves: int
    mean_reward: float | None


class Result(Model):
    task: str
    group: int
    member: int
    episode: str
    sandbox_id: str | None
    outcome: str
    reward: float | None
    rewards: dict[str, float] | None
    error: str | None
    warning: str | None = None
    subtasks: list[SubtaskGrade] = []
    earlier_rewards: list[float | None] = []
    corrected_task_id: str | None = None
    kept_until: datetime | None = None
    trajectory: str | None
    steps: int
    attempts: int
    timings: Timings
    lineage: list[BranchPoint] = []
    nodes: list[Node] = []


class Turn(Model):
    step: int
    start: int
    end: int
    finish_reason: str | None
    weights_version: str | None
    extra: dict[str, Any] | None
    is_inherited: bool


class TokenSequence(Model):
    episode: str
    task: str
    group: int | None
    member: int | None
    part: int
    token_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    reward: float | None
    rewards: dict[str, float] | None
    outcome: str | None
    metadata: Any = None
    turns: list[Turn]
