"""Drives Coppice with E2B's Python SDK, sync and async. clients.test.js runs it."""

import asyncio
import os
from importlib.metadata import version

from e2b import AsyncSandbox, CommandExitException, PtySize, Sandbox, SandboxQuery

assert os.environ["E2B_API_URL"].startswith("http://127.0.0.1:")


def drive_sync() -> None:
    sandbox = Sandbox.create(metadata={"client": "python sync"}, envs={"WORD": "é"})
    assert sandbox.commands.run("echo $WORD").stdout == "é\n"
    try:
        sandbox.commands.run("exit 4")
        raise AssertionError("no exception")
    except CommandExitException as error:
        assert error.exit_code == 4

    sandbox.files.make_dir("watched")
    watcher = sandbox.files.watch_dir("watched")
    sandbox.files.write("watched/a", b"\x00\xff")
    assert [event.type.value for event in watcher.get_new_events()] == ["create", "chmod", "write"]
    watcher.stop()
    watcher = sandbox.files.watch_dir("watched", recursive=True)
    sandbox.files.write("watched/new/b", "text")
    assert ("write", "new/b") in [(event.type.value, event.name) for event in watcher.get_new_events()]
    watcher.stop()
    assert sandbox.files.read("watched/a", format="bytes") == b"\x00\xff"

    cat = sandbox.commands.run("cat", background=True, stdin=True)
    cat.disconnect()
    listed = Sandbox.list(query=SandboxQuery(metadata={"client": "python sync"})).next_items()
    assert [item.sandbox_id for item in listed] == [sandbox.sandbox_id]
    assert sandbox.get_metrics()[-1].mem_total > 0

    sandbox.pause()
    assert sandbox.get_info().state.value == "paused"
    sandbox.connect()
    (child,) = sandbox.fork()
    for copy in (sandbox, child):
        handle = copy.commands.connect(cat.pid)
        copy.commands.send_stdin(cat.pid, copy.sandbox_id)
        copy.commands.close_stdin(cat.pid)
        assert handle.wait().stdout == copy.sandbox_id
        assert copy.kill()
    assert not sandbox.is_running()


async def drive_async() -> None:
    sandbox = await AsyncSandbox.create()
    await sandbox.files.write("note", "async")
    screen = bytearray()
    terminal = await sandbox.pty.create(PtySize(rows=30, cols=90), on_data=screen.extend)
    await sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    await terminal.wait()
    assert b"30 90" in screen

    snapshot = await sandbox.create_snapshot()
    copies = [await AsyncSandbox.create(snapshot.snapshot_id), *await sandbox.fork(count=2)]
    results = await asyncio.gather(*(copy.commands.run("cat note") for copy in copies))
    assert [result.stdout for result in results] == ["async"] * 3
    assert all(await asyncio.gather(*(each.kill() for each in (sandbox, *copies))))
    assert await AsyncSandbox.delete_snapshot(snapshot.snapshot_id)


drive_sync()
asyncio.run(drive_async())
print(f"Python e2b {version('e2b')} passed")
