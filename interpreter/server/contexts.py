"""All of a sandbox's contexts. A language's default one has the language's name as its id."""

import asyncio
import os
import uuid
from collections.abc import Iterator

from . import limits
from .context import Context
from .errors import KernelError, Refusal
from .languages import BASH, JAVASCRIPT, PYTHON, Language


class Contexts:
    def __init__(self, home: str) -> None:
        self._home = home
        self._by_id: dict[str, Context] = {}

    def __iter__(self) -> Iterator[Context]:
        return iter(list(self._by_id.values()))

    async def start(self) -> None:
        # Deno starts at its first use: its random generators cannot be reseeded, and the template would hold them.
        python, _, bash = (self.default_for(language) for language in (PYTHON, JAVASCRIPT, BASH))
        await asyncio.gather(python.start_for_template(), bash.start_for_template())

    async def close(self) -> None:
        await asyncio.gather(*(context.close() for context in self))

    def _add(self, context_id: str, language: Language, cwd: str) -> Context:
        if len(self._by_id) >= limits.CONTEXTS:
            raise Refusal(429, f"A sandbox may have {limits.CONTEXTS} contexts; remove one first")
        self._by_id[context_id] = Context(context_id, language, cwd)
        return self._by_id[context_id]

    def default_for(self, language: Language) -> Context:
        return self._by_id.get(language.name) or self._add(language.name, language, self._home)

    def find(self, context_id: str) -> Context:
        if context_id not in self._by_id:
            raise Refusal(404, f"There is no context {context_id!r:.50}")
        return self._by_id[context_id]

    async def create(self, language: Language, cwd: str | None) -> Context:
        folder = os.path.join(self._home, cwd) if cwd else self._home
        if not os.path.isdir(folder):
            raise Refusal(400, f"cwd: {folder!r:.200} is not a folder")
        context = self._add(str(uuid.uuid4()), language, folder)
        try:
            await context.start()
        except KernelError:
            self._by_id.pop(context.id, None)
            await context.close()
            raise
        return context

    async def remove(self, context_id: str) -> None:
        context = self.find(context_id)
        del self._by_id[context_id]
        await context.close()
