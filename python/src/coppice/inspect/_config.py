"""What a sandbox starts from, and the task that says so to Coppice."""

import shutil
import tempfile
from pathlib import Path
from typing import Self

from anyio.to_thread import run_sync
from inspect_ai.util import SandboxEnvironmentConfigType, is_compose_yaml, is_dockerfile
from pydantic import BaseModel, PositiveInt, model_validator

from .. import AsyncCoppice


class Config(BaseModel, frozen=True, extra="forbid"):
    """With neither `template` nor `dockerfile`, the template `base`."""

    template: str | None = None
    setup: str | None = None
    """With a template: a command that runs once, before the forks."""
    dockerfile: str | None = None
    """Its folder is the build's context. Its ENTRYPOINT runs once, before the forks."""
    cpus: PositiveInt | None = None
    memory_mb: PositiveInt | None = None
    internet: bool = False
    """Off by default, as in Inspect's Docker sandbox."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.dockerfile and (self.template or self.setup):
            raise ValueError("A dockerfile goes with neither template nor setup; use its FROM and its ENTRYPOINT")
        if not self.dockerfile and (self.cpus or self.memory_mb):
            raise ValueError("cpus and memory_mb need a dockerfile, since a template has its own size")
        return self


def config_of(given: SandboxEnvironmentConfigType | None) -> Config:
    if given is None or isinstance(given, Config):
        return given or Config()
    if not isinstance(given, str) or is_compose_yaml(given):
        raise ValueError(f"The sandbox coppice takes a template, a Dockerfile or its Config, and no Compose: {given}")
    return Config(dockerfile=given) if is_dockerfile(given) else Config(template=given)


async def add_task(coppice: AsyncCoppice, config: Config) -> str:
    """Gives the task's id. Inspect scores, so its verifier never runs."""
    if config.dockerfile:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "inspect")
            await run_sync(_write_harbor_task, folder, Path(config.dockerfile), config)
            [task] = await coppice.add_tasks(folder)
        return task.task_id
    rules = {} if config.internet else {"network": {"denyOut": ["0.0.0.0/0"]}}
    request = {
        "name": "inspect",
        "instruction": "",
        "environment": {"template": config.template or "base", "setup": config.setup or "", **rules},
        "agent": rules,
        "verifier": {"command": "false"},
    }
    return str((await coppice._api.call("POST", "/tasks", request))["taskId"])


def _write_harbor_task(folder: Path, dockerfile: Path, config: Config) -> None:
    recipe = dockerfile.read_bytes()
    context = folder / "environment"
    shutil.copytree(dockerfile.parent, context, symlinks=True)
    # Harbor would take a Compose file for the task's own, and a link here would be written through.
    for name in ("Dockerfile", "docker-compose.yaml"):
        (context / name).unlink(missing_ok=True)
    (context / "Dockerfile").write_bytes(recipe)
    settings = {"cpus": config.cpus, "memory_mb": config.memory_mb}
    lines = [f"{name} = {value}" for name, value in settings.items() if value]
    lines.append(f'network_mode = "{"public" if config.internet else "no-network"}"')
    (folder / "task.toml").write_text("\n".join(["[environment]", *lines]))
    (folder / "instruction.md").write_text("Inspect gives the instruction.")
    (folder / "tests").mkdir()
    (folder / "tests/test.sh").write_text("false")
