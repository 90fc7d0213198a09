"""Turns what Harbor hands an environment into a task of Coppice's, which is built as any other."""

import asyncio
import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._runtime import PerProcess, on_own_loop, spawn
from ..client import AsyncCoppice
from ..models import Task


@dataclass(frozen=True)
class Definition:
    toml: str
    context: Path | None
    """The folder with the Dockerfile, if one is built."""
    content_id: str


def toml_of(value: Any) -> str:
    """As one inline value, less the keys that are None. JSON's scalars are TOML's too."""
    if isinstance(value, Mapping):
        pairs = (f"{toml_of(key)} = {toml_of(each)}" for key, each in value.items() if each is not None)
        return "{" + ", ".join(pairs) + "}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


_added = PerProcess(dict[tuple[str, Definition], asyncio.Task[Task]])


def _write(definition: Definition, folder: Path) -> None:
    (folder / "task.toml").write_text(definition.toml, encoding="utf-8")
    # Harbor itself instructs and grades.
    (folder / "instruction.md").touch()
    (folder / "tests").mkdir()
    (folder / "tests/test.sh").touch()
    if definition.context:
        shutil.copytree(definition.context, folder / "environment", symlinks=True)


async def _add(coppice: AsyncCoppice, definition: Definition) -> Task:
    with tempfile.TemporaryDirectory(prefix="coppice-harbor-") as folder:
        await asyncio.to_thread(_write, definition, Path(folder))
        [task] = await coppice.add_tasks(folder)
    return task


@on_own_loop
async def task_for(coppice: AsyncCoppice, definition: Definition) -> Task:
    """Trials share one upload and one build. A later trial tries again after a failure."""
    added, key = _added.get(), (coppice.url, definition)
    if key not in added or (added[key].done() and added[key].exception()):
        added[key] = spawn(_add(coppice, definition))
    return await asyncio.shield(added[key])
