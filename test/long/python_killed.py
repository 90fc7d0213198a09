"""Kills sandboxes under the streams of E2B's Python SDK, sync and async. clients.test.js runs it."""

import asyncio
import os

from e2b import AsyncSandbox, PtySize, Sandbox, TimeoutException

assert os.environ["E2B_API_URL"].startswith("http://127.0.0.1:")

SIZE = PtySize(rows=24, cols=80)


def assert_says_killed(error: object) -> None:
    assert isinstance(error, TimeoutException) and "The sandbox was killed" in str(error), repr(error)


def kill_sync() -> None:
    sandbox = Sandbox.create()
    command = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    handles = [command, sandbox.commands.connect(command.pid, timeout=0), sandbox.pty.create(SIZE, timeout=0)]
    sandbox.kill()
    for handle in handles:
        try:
            outcome = handle.wait()
        except Exception as error:
            outcome = error
        assert_says_killed(outcome)


async def kill_async() -> None:
    sandbox = await AsyncSandbox.create()
    command = await sandbox.commands.run("sleep 1000", background=True, timeout=0)
    terminal = await sandbox.pty.create(SIZE, on_data=lambda _: None, timeout=0)
    watched = asyncio.get_running_loop().create_future()
    watch = await sandbox.files.watch_dir(".", on_event=lambda _: None, on_exit=watched.set_result, timeout=0)
    await sandbox.kill()
    for outcome in await asyncio.gather(command.wait(), terminal.wait(), watched, return_exceptions=True):
        assert_says_killed(outcome)
    await watch.stop()


kill_sync()
asyncio.run(kill_async())
# In 2.45 a native thread of the SDK's HTTP client can abort the interpreter while it shuts down.
os._exit(0)
