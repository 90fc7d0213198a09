"""A taskset for vf-eval, whose reward is read from the sandbox."""

import verifiers.v1 as vf

__all__ = ["MarksTaskset"]


class MarkTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=1.0)
    async def marked(self, runtime: vf.Runtime) -> float:
        return float((await runtime.run(["test", "-e", "/app/mark"], {})).exit_code == 0)


class MarksTaskset(vf.Taskset[MarkTask, vf.TasksetConfig]):
    def load(self):
        prompts = ["Make the file mark.", "Do nothing."]
        return [MarkTask(vf.TaskData(name=prompt, prompt=prompt), self.config.task) for prompt in prompts]
