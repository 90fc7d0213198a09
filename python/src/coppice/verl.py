"""verl's own tool loop, with a shell in an episode as its tool and the task's verifier as its reward."""

import functools
import json
from typing import Any

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.tools.function_tool import FunctionTool
from verl.tools.schemas import OpenAIFunctionToolSchema

from . import BASH_TOOL_DESCRIPTION, AsyncCoppice, AsyncEpisode, AsyncStarts, CoppiceError

_PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
_SCHEMA = {
    "type": "function",
    "function": {"name": "bash", "description": BASH_TOOL_DESCRIPTION, "parameters": _PARAMETERS},
}


@functools.cache
def _starts_for(options: str) -> AsyncStarts:
    """verl makes a loop for each member, so what members share belongs to the process."""
    return AsyncCoppice().starts(on_loss="replay", **json.loads(options))


class AgentLoop(ToolAgentLoop):
    """A row's `task` is a task's id or a light task. `episode`, from the YAML, has the options of `Coppice.starts`.

    A member with no reward raises, which is how verl's trainer is told to leave one out.
    """

    def __init__(self, *args: Any, episode: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._starts = _starts_for(json.dumps(OmegaConf.to_object(OmegaConf.create(episode or {})), sort_keys=True))
        self._fault: CoppiceError | None = None

    async def run(self, sampling_params: dict[str, Any], priority: int = 0, **row: Any) -> AgentLoopOutput:
        if row.get("task") is None:
            raise ValueError("Each row needs the column `task`: a task's id, or a light task")
        [episode] = await self._starts.fork(row["task"])
        async with episode:
            self._add_shell(episode)
            prompt = list(row["raw_prompt"])
            if not any(message["role"] == "user" for message in prompt):
                prompt.append({"role": "user", "content": episode.instruction})
            output: AgentLoopOutput = await super().run(sampling_params, priority, **{**row, "raw_prompt": prompt})
            if self._fault:
                raise self._fault
            grade = await episode.grade()
        output.reward_score = grade.require_reward()
        output.extra_fields.update(episode_id=episode.episode_id, outcome=grade.outcome)
        return output

    def _add_shell(self, episode: AsyncEpisode) -> None:
        async def bash(command: str) -> str:
            try:
                return await episode.observe(command)
            except CoppiceError as fault:
                # verl would only show it to the model, and go on to a reward.
                self._fault = fault
                raise

        schema = OpenAIFunctionToolSchema.model_validate(_SCHEMA)
        self.tools[schema.function.name] = FunctionTool(schema.function.name, bash, schema, is_async=True)
        self.tool_schemas.append(_SCHEMA)
