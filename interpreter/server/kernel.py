"""One Jupyter kernel: its process and its channels."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty
from typing import Any, Self

import zmq
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from . import limits
from .errors import KernelError
from .languages import Language

Message = dict[str, Any]

# How soon a kernel's death or a caller's leaving is noticed.
POLL_SECONDS = 0.25


class _OneSpec(KernelSpecManager):
    """Stands for the kernels that are installed, which a user may change."""

    def __init__(self, language: Language) -> None:
        super().__init__()
        # A kernel must not outlive a server that is killed.
        command = ["setpriv", "--pdeathsig", "KILL", *language.command]
        self._spec = KernelSpec(argv=command, interrupt_mode=language.interrupt_mode)

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        return self._spec


class Kernel:
    def __init__(self, language: Language, manager: AsyncKernelManager) -> None:
        self.language = language
        self._manager = manager
        self._client = manager.client()
        self._client.context.setsockopt(zmq.RCVHWM, limits.UNREAD_MESSAGES)
        self._client.start_channels(stdin=False, hb=False, control=False)
        self._is_in_use = False
        self._is_stopped = False

    @classmethod
    async def start(cls, language: Language, cwd: str) -> Self:
        manager = AsyncKernelManager(kernel_name=language.name, kernel_spec_manager=_OneSpec(language))
        variables = {**os.environ, **language.variables, "PWD": cwd}
        try:
            # A kernel repeats there what its code prints, which would fill the server's log.
            await manager.start_kernel(cwd=cwd, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        except OSError as error:
            await manager.cleanup_resources()
            raise KernelError(f"The {language.name} kernel did not start: {error}") from error
        kernel = cls(language, manager)
        try:
            await kernel._client.wait_for_ready(limits.KERNEL_START_SECONDS)
        except RuntimeError as error:
            await kernel.stop()
            command = " ".join(language.command[:3])
            raise KernelError(f"The {language.name} kernel (`{command}`) did not start: {error}") from error
        return kernel

    async def is_alive(self) -> bool:
        return not self._is_stopped and await self._manager.is_alive()

    async def require_life(self) -> None:
        if self._is_stopped:
            raise KernelError("The context was restarted or removed during the run")
        if await self._manager.is_alive():
            return
        status = await self._manager.provisioner.poll() if self._manager.provisioner else None
        how = "was killed, perhaps for lack of memory" if status == -signal.SIGKILL else f"ended with status {status}"
        raise KernelError(f"The {self.language.name} kernel {how}. The context's variables are lost")

    async def interrupt(self) -> None:
        await self._manager.interrupt_kernel()

    async def stop(self) -> None:
        """Kills its process group. A run in progress then fails."""
        if self._is_stopped:
            return
        self._is_stopped = True
        if not self._is_in_use:
            self._client.stop_channels()
        await self._manager.shutdown_kernel(now=True)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the channels open, since closing one cancels the task that waits on it."""
        self._is_in_use = True
        try:
            yield
        finally:
            self._is_in_use = False
            if self._is_stopped:
                self._client.stop_channels()

    def submit(self, code: str, is_silent: bool) -> str:
        """Returns the request's id."""
        # With `stop_on_error`, an error would also fail the next run if that came soon enough.
        return str(self._client.execute(code, silent=is_silent, allow_stdin=False, stop_on_error=False))

    async def next_message(self) -> Message | None:
        """None after a moment with none."""
        with suppress(Empty):
            if not self._is_stopped:
                return await self._client.get_iopub_msg(timeout=POLL_SECONDS)
        await self.require_life()
        return None

    async def reply_to(self, request_id: str, wait_seconds: float = 0) -> Message | None:
        with suppress(Empty):
            while True:
                message = await self._client.get_shell_msg(timeout=wait_seconds)
                if message["parent_header"].get("msg_id") == request_id:
                    return dict(message["content"])
        await self.require_life()
        return None

    async def discard_unread(self) -> None:
        """What background threads and abandoned runs have printed. It is not parsed, which would take long."""
        socket = self._client.iopub_channel.socket
        assert socket
        with suppress(zmq.Again):
            for _ in range(limits.UNREAD_MESSAGES):
                await socket.recv_multipart(zmq.NOBLOCK)
