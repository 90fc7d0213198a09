"""One run of code on a kernel: its output is relayed, and it is interrupted if its listener leaves."""

import asyncio
import time
import uuid
from typing import Protocol

from . import limits
from .errors import KernelError
from .events import Event, error_of, events_of, output
from .kernel import POLL_SECONDS, Kernel, Message

# A kernel's last message soon follows its reply, unless it was dropped.
QUIET_POLLS = 40
LOST_OUTPUT = "Some output was lost: it came faster than it was read\n"


class Listener(Protocol):
    @property
    def is_abandoned(self) -> bool: ...

    async def send(self, event: Event) -> None: ...


class _Errors:
    """Listens to a silent run."""

    is_abandoned = False

    def __init__(self) -> None:
        self.heard: list[Event] = []

    async def send(self, event: Event) -> None:
        if event["type"] == "error":
            self.heard.append(event)


class _Request:
    def __init__(self, kernel: Kernel, code: str, listener: Listener, is_silent: bool) -> None:
        self._kernel = kernel
        self._listener = listener
        self._id = kernel.submit(code, is_silent)
        self._reply: Message | None = None
        self._quiet_polls = 0

    async def _has_replied(self, wait_seconds: float = 0) -> bool:
        self._reply = self._reply or await self._kernel.reply_to(self._id, wait_seconds)
        return self._reply is not None

    async def _next_message(self) -> Message | None:
        # While messages are waiting, nothing else lets other requests be served.
        await asyncio.sleep(0)
        message = await self._kernel.next_message()
        if message:
            self._quiet_polls = 0
        elif await self._has_replied():
            self._quiet_polls += 1
        return message

    async def _relay(self, message: Message) -> None:
        for event in events_of(message["msg_type"], message["content"]):
            await self._listener.send(event)

    async def _interrupt(self) -> None:
        while not await self._has_replied():
            await self._kernel.interrupt()
            deadline = time.monotonic() + limits.INTERRUPT_SECONDS
            while time.monotonic() < deadline:
                if await self._has_replied(POLL_SECONDS):
                    return
            if self._kernel.language.is_killed_if_deaf:
                await self._kernel.stop()

    async def follow(self) -> Event | None:
        """Relays messages until the kernel is idle. Returns an error that only the kernel's reply told of."""
        has_begun = has_failed = False
        while self._quiet_polls < QUIET_POLLS:
            # Until it has begun, a kernel ignores an interrupt.
            if self._listener.is_abandoned and has_begun:
                await self._interrupt()
                await self._kernel.discard_unread()
                return None
            message = await self._next_message()
            if not message or message["parent_header"].get("msg_id") != self._id:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            has_begun = has_begun or message["msg_type"] != "status"
            has_failed = has_failed or message["msg_type"] == "error"
            await self._relay(message)
        else:
            await self._listener.send(output("stderr", LOST_OUTPUT))
        await self._has_replied(limits.INTERRUPT_SECONDS)
        return error_of(self._reply) if self._reply and self._reply["status"] == "error" and not has_failed else None

    async def follow_to(self, mark: str) -> None:
        """Relays output, whichever request the kernel says it is of, until `mark` is printed."""
        wanted_at = time.monotonic()
        while self._quiet_polls < QUIET_POLLS:
            if not self._listener.is_abandoned:
                wanted_at = time.monotonic()
            elif time.monotonic() > wanted_at + limits.INTERRUPT_SECONDS:
                # The rest would go to the next run.
                await self._kernel.stop()
            message = await self._next_message()
            if message and message["msg_type"] == "stream":
                if message["content"]["text"] == mark:
                    return
                await self._relay(message)
        await self._listener.send(output("stderr", LOST_OUTPUT))


async def _error_from(kernel: Kernel, code: str) -> Event | None:
    errors = _Errors()
    untold = await _Request(kernel, code, errors, is_silent=True).follow()
    return errors.heard[0] if errors.heard else untold


async def run_silently(kernel: Kernel, code: str) -> None:
    if not code:
        return
    await kernel.require_life()
    with kernel.in_use():
        await kernel.discard_unread()
        if error := await _error_from(kernel, code):
            problem = f"{error['name']}: {error['value']}"
            raise KernelError(f"The {kernel.language.name} kernel could not be prepared: {problem}")


async def run_code(kernel: Kernel, code: str, listener: Listener) -> None:
    """Returns once the kernel is free again."""
    language = kernel.language
    await kernel.require_life()
    with kernel.in_use():
        await kernel.discard_unread()
        untold = await _Request(kernel, code, listener, is_silent=False).follow()
        if language.code_to_mark:
            mark = str(uuid.uuid4())
            await _Request(kernel, language.code_to_mark(mark), listener, is_silent=True).follow_to(mark)
        if untold:
            explained = await _error_from(kernel, language.code_to_explain(code)) if language.code_to_explain else None
            await listener.send({**explained, "traceback": ""} if explained else untold)
