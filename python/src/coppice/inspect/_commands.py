"""A command with Inspect's meaning, run through E2B's SDK."""

import contextlib
import shlex
from collections.abc import Mapping, Sequence

import anyio
from e2b import AsyncCommandHandle, AsyncSandbox, CommandExitException, NotFoundException, SandboxException
from inspect_ai.util import ExecResult, SandboxTimeoutError

LAUNCHER = "coppice-exec"
"""The name with which the launcher's own complaints begin."""

# The command line comes first on standard input, where its size has no limit. The launcher outlives the command, so
# that a death by a signal is 128 plus its number, and says nothing of that. -p keeps it from reading BASH_ENV.
_SCRIPT = 'LC_ALL=C read -rN "$1" || exit; exec 3>&2 2>&-; (exec 2>&3 3>&-; eval "$REPLY"); exit'
_CHUNK_BYTES = 1 << 20
_KILL_SECONDS = 30


class _Tail:
    """The last `limit` bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = bytearray()

    def add(self, text: str) -> None:
        self._kept += text.encode()
        del self._kept[: -self._limit]

    def __str__(self) -> str:
        return self._kept.decode(errors="ignore")


async def run_command(
    sandbox: AsyncSandbox,
    command: Sequence[str],
    *,
    stdin: bytes | None,
    cwd: str | None,
    env: Mapping[str, str] | None,
    user: str | None,
    timeout_seconds: float | None,
    output_bytes: int,
) -> ExecResult[str]:
    """A command that times out or is cancelled is killed, with its process group."""
    line = _line_of(command, cwd, has_input=stdin is not None)
    stdout, stderr = _Tail(output_bytes), _Tail(output_bytes)
    handle = await sandbox.commands.run(
        str(len(line)),
        shell=["/bin/bash", "-p", "-c", _SCRIPT, LAUNCHER],
        background=True,
        stdin=True,
        envs=dict(env or {}),
        user=user,
        timeout=0,
        retain_output=False,
        on_stdout=stdout.add,
        on_stderr=stderr.add,
    )
    exit_code = None
    try:
        with anyio.move_on_after(timeout_seconds):
            await _feed(handle, line + (stdin or b""))
            exit_code = await _exit_code_of(handle)
    finally:
        if exit_code is None:
            with anyio.move_on_after(_KILL_SECONDS, shield=True), contextlib.suppress(SandboxException):
                await handle.kill()
            with anyio.CancelScope(shield=True):
                await handle.disconnect()
    if exit_code is None:
        message = f"The command timed out after {timeout_seconds} s"
        raise SandboxTimeoutError(message, f"{stdout}{stderr}", reason="unknown")
    return ExecResult(success=exit_code == 0, returncode=exit_code, stdout=str(stdout), stderr=str(stderr))


def _line_of(command: Sequence[str], cwd: str | None, *, has_input: bool) -> bytes:
    line = f"exec -- {shlex.join(command)}{'' if has_input else ' </dev/null'}"
    if cwd:
        line = f"cd -- {shlex.quote(cwd if cwd.startswith('/') else f'./{cwd}')} && {line}"
    if "\0" in line:
        # Python's own words, which Inspect shows to the model as its mistake.
        raise ValueError("embedded null byte")
    return line.encode(errors="replace")


async def _feed(handle: AsyncCommandHandle[None], data: bytes) -> None:
    try:
        for start in range(0, len(data), _CHUNK_BYTES):
            await handle.send_stdin(data[start : start + _CHUNK_BYTES], request_timeout=0)
        await handle.close_stdin()
    except SandboxException as error:
        # A command may end without reading all of its input.
        if not isinstance(error, NotFoundException) and "stdin not enabled or closed" not in str(error):
            raise


async def _exit_code_of(handle: AsyncCommandHandle[None]) -> int:
    try:
        return (await handle.wait()).exit_code
    except CommandExitException as failure:
        return failure.exit_code
