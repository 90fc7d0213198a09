"""OpenEnv's own client drives the server that `python -m coppice.openenv` starts."""

import asyncio
import json
import re
import socket
import subprocess
import sys

import httpx
import pytest
from cluster import READ_TOKEN, RIGHT, TASK, TOKEN, WRONG, await_sandboxes, get, kill_every_vm, until
from openenv.core import GenericEnvClient
from websockets.asyncio.client import connect

pytestmark = pytest.mark.anyio
SERVE = [sys.executable, "-m", "coppice.openenv"]
STARTS = 1


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    file = tmp_path_factory.mktemp("tasks") / "tasks.jsonl"
    file.write_text(f"{json.dumps({**TASK, 'id': 'other', 'instruction': 'Rest.'})}\n{json.dumps(TASK)}\n")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen([*SERVE, file, "--port", str(port), "--max-sessions", "2", "--max-steps", "3"])

    def is_listening():
        assert server.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        until("the server listens", is_listening)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()
    await_sandboxes(0)


def session(url):
    return GenericEnvClient(url, message_timeout_s=300)


async def test_sessions_fork_from_one_set_up_up_to_the_limit(url):
    async with session(url) as first, session(url) as second:
        begun = await asyncio.gather(first.reset(task="greet"), second.reset(seed=3))
        assert [each.observation["text"] for each in begun] == [TASK["instruction"]] * 2
        async with connect(f"{url.replace('http', 'ws')}/ws") as third:
            assert json.loads(await third.recv())["data"]["code"] == "CAPACITY_REACHED"
        read = [await each.step({"command": READ_TOKEN}) for each in (first, second)]
        assert len({re.search(TOKEN, each.observation["text"])[0] for each in read}) == 1
        assert [each.done for each in read] == [False, False]
        await first.step({"command": RIGHT})
        assert (await second.step({"command": f"{WRONG}; false"})).observation["text"] == "[exit code 1]"
        submitted, at_the_limit = await first.step({"submit": True}), await second.step({"command": "true"})
        assert [(each.done, each.reward) for each in (submitted, at_the_limit)] == [(True, 1), (True, 0)]
        state = await first.state()
        assert (state["task"], get(f"/coppice/v1/episodes/{state['episode_id']}")["state"]) == ("greet", "closed")
    await_sandboxes(STARTS)


async def test_a_second_reset_and_a_socket_that_is_cut_free_their_episodes(url):
    async with connect(f"{url.replace('http', 'ws')}/ws") as client:
        for _ in range(2):
            await client.send(json.dumps({"type": "reset", "data": {"task": "greet"}}))
            assert json.loads(await client.recv())["type"] == "observation"
        await asyncio.to_thread(await_sandboxes, STARTS + 1)
        client.transport.abort()
    await_sandboxes(STARTS)


async def test_a_session_goes_on_after_its_vm_is_lost(url):
    async with session(url) as client:
        await client.reset(task="greet")
        await client.step({"command": "word=hello"})
        kill_every_vm()
        assert (await client.step({"command": "echo $word > /tmp/f", "submit": True})).reward == 1
        assert get(f"/coppice/v1/episodes/{(await client.state())['episode_id']}")["generation"] > 0


async def test_no_reward_and_bad_input_are_errors_with_their_cause(url):
    async with session(url) as client:
        with pytest.raises(RuntimeError, match="no task 'absent'"):
            await client.reset(task="absent")
        with pytest.raises(RuntimeError, match="and not tasks"):
            await client.reset(tasks="greet")
        await client.reset(task="greet")
        with pytest.raises(RuntimeError, match="needs a command"):
            await client.step({})
        assert "was not run" in (await client.step({"command": "\0"})).observation["text"]
        with pytest.raises(RuntimeError, match=r"no reward \(verifier_error\)"):
            await client.step({"submit": True})
        with pytest.raises(RuntimeError, match="reset first"):
            await client.step({"command": "true"})
    await_sandboxes(STARTS)


def test_the_tasks_are_listed(url):
    listed = httpx.post(f"{url}/coppice/tasks", json={"split": "train"}, timeout=60).json()
    assert listed["tasks"] == [{"task": "other"}, {"task": "greet"}]


def test_tasks_that_are_not_there_are_named(tmp_path):
    ended = subprocess.run([*SERVE, tmp_path / "absent"], capture_output=True, text=True)
    assert (ended.returncode, "absent" in ended.stderr, "Traceback" in ended.stderr) == (1, True, False)
