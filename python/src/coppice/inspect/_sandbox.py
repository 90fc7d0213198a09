"""One sample's sandbox: its commands and files."""

import base64
import errno
import os
import posixpath
from typing import Literal, overload

from e2b import AsyncSandbox, AuthenticationException
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
)

from .. import AsyncCoppice, AsyncEpisode, CoppiceError
from ._commands import LAUNCHER, run_command

# Files go through commands, because E2B's file calls act as root and Inspect wants the user's permissions enforced.
_FILE_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/.coppice/bin", "LC_ALL": "C"}
_FILE_SECONDS = 600
_READ = 'set -o pipefail; head -c "$2" <"$1" | base64'
_WRITE = 'mkdir -p -- "$2" && cat >"$1"'
_ERRNOS = {os.strerror(code): code for code in errno.errorcode}
_CANNOT_EXECUTE = 126


class Sandbox(SandboxEnvironment):
    def __init__(self, coppice: AsyncCoppice, episode: AsyncEpisode, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.episode = episode
        self._coppice = coppice
        self._sandbox = sandbox

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        result = await self._run(cmd, input, cwd, env, user, timeout, SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE)
        is_refused = result.returncode == _CANNOT_EXECUTE and result.stderr.startswith(f"{LAUNCHER}: ")
        if is_refused and os.strerror(errno.EACCES) in result.stderr:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return result

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await self._on_file(file, _WRITE, posixpath.dirname(file) or ".", user, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        contents = base64.b64decode(await self._on_file(file, _READ, str(limit + 1), user))
        if len(contents) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return contents.decode() if text else contents

    async def _on_file(
        self, file: str, script: str, argument: str, user: str | None, stdin: str | bytes | None = None
    ) -> str:
        command = ["/bin/bash", "-p", "-c", script, "bash", file, argument]
        room_for_base64 = 2 * SandboxEnvironmentLimits.MAX_READ_FILE_SIZE + 4096
        result = await self._run(command, stdin, None, _FILE_ENV, user, _FILE_SECONDS, room_for_base64)
        if result.success:
            return result.stdout
        cause = result.stderr.strip().rpartition(": ")[2]
        if cause in _ERRNOS:
            raise OSError(_ERRNOS[cause], cause, file)
        raise OSError(f"{file}: {result.stderr.strip() or f'exit code {result.returncode}'}")

    async def _run(
        self,
        command: list[str],
        stdin: str | bytes | None,
        cwd: str | None,
        env: dict[str, str] | None,
        user: str | None,
        timeout_seconds: int | None,
        output_bytes: int,
    ) -> ExecResult[str]:
        try:
            result = await run_command(
                self._sandbox,
                command,
                stdin=stdin.encode() if isinstance(stdin, str) else stdin,
                cwd=cwd,
                env=env,
                user=user,
                timeout_seconds=timeout_seconds,
                output_bytes=output_bytes,
            )
        except Exception as error:
            await self._require_no_loss()
            if isinstance(error, AuthenticationException) and user:
                raise SandboxUserUnsupportedError(str(error)) from error
            raise
        await self._require_no_loss()
        return result

    async def _require_no_loss(self) -> None:
        """A lost sandbox comes back as it once was, which E2B's SDK cannot see. No score may rest on that."""
        view = await self._coppice._api.call("GET", f"/sandboxes/{self._sandbox.sandbox_id}")
        if view["recoveryCount"]:
            raise CoppiceError(
                f"The sandbox was lost, and the sample's work with it: {view['recoveries'][-1]['reason']}"
            )
