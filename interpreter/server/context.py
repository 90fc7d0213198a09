"""A context: a kernel that is replaced when it ends, and the queue of its runs."""

import asyncio
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from . import limits
from .errors import KernelError, Refusal
from .events import error, output
from .kernel import Kernel
from .languages import Language
from .run import Listener, run_code, run_silently

Variables = Mapping[str, str]


@dataclass
class _Session:
    """What lasts as long as one kernel."""

    kernel: Kernel
    # As the server last set them. What the code itself has set is left alone.
    variables: Variables = field(default_factory=lambda: dict(os.environ))
    run_count: int = 0
    needs_reseed: bool = False
    follows_a_loss: bool = False


class Context:
    def __init__(self, context_id: str, language: Language, cwd: str) -> None:
        self.id = context_id
        self.language = language
        self.cwd = cwd
        self._session: _Session | None = None
        self._is_closed = False
        self._queued_runs = 0
        self._turn = asyncio.Lock()
        # Apart from `_turn`, so that a restart does not wait for the run that it is to end.
        self._changing = asyncio.Lock()

    async def _live_session(self) -> _Session:
        async with self._changing:
            if self._is_closed:
                raise KernelError("The context was removed")
            last = self._session
            if last and await last.kernel.is_alive():
                return last
            if last:
                await last.kernel.stop()
            self._session = _Session(await Kernel.start(self.language, self.cwd), follows_a_loss=last is not None)
            await run_silently(self._session.kernel, self.language.prelude)
            return self._session

    async def _end_session(self) -> None:
        async with self._changing:
            if self._session:
                await self._session.kernel.stop()
            self._session = None

    async def start(self) -> None:
        await self._live_session()

    async def start_for_template(self) -> None:
        session = await self._live_session()
        session.needs_reseed = True
        try:
            await run_silently(session.kernel, self.language.warm_up)
        except KernelError as failure:
            # A user may have removed or replaced a package, and other code still runs.
            logging.warning("%s", failure)

    async def restart(self) -> None:
        await self._end_session()
        await self.start()

    async def close(self) -> None:
        self._is_closed = True
        await self._end_session()

    @contextmanager
    def place_in_queue(self) -> Iterator[None]:
        if self._queued_runs >= limits.QUEUED_RUNS:
            raise Refusal(429, f"The context has {limits.QUEUED_RUNS} runs queued; wait for them, or restart it")
        self._queued_runs += 1
        try:
            yield
        finally:
            self._queued_runs -= 1

    async def _set_variables(self, session: _Session, wanted: Variables) -> None:
        names = session.variables.keys() | wanted.keys()
        changes = {name: wanted.get(name) for name in names if wanted.get(name) != session.variables.get(name)}
        if changes:
            await run_silently(session.kernel, self.language.code_to_set(changes))
        session.variables = wanted

    async def _run(self, code: str, lasting: Variables, own: Variables, listener: Listener) -> None:
        session = await self._live_session()
        if session.needs_reseed:
            session.needs_reseed = False
            await run_silently(session.kernel, self.language.reseed)
        # The run's own are set even if they seem unchanged: earlier code may have changed them.
        session.variables = {name: value for name, value in session.variables.items() if name not in own}
        await self._set_variables(session, {**lasting, **own})
        if not listener.is_abandoned:
            session.run_count += 1
            await listener.send({"type": "number_of_executions", "execution_count": session.run_count})
            if session.follows_a_loss and session.run_count == 1:
                await listener.send(output("stderr", "The context's kernel had ended, so this is a new one\n"))
            await run_code(session.kernel, code, listener)
        # The run itself is over, and the next one deals with a kernel that has ended.
        with suppress(KernelError):
            await self._set_variables(session, lasting)

    async def run(self, code: str, of_sandbox: Variables, own: Variables, listener: Listener) -> None:
        """Waits for its turn. A kernel's failure goes to the listener, as the code's own does."""
        async with self._turn:
            if listener.is_abandoned:
                return
            try:
                await self._run(code, {**os.environ, **of_sandbox}, own, listener)
            except KernelError as failure:
                await listener.send(error("KernelError", str(failure)))
