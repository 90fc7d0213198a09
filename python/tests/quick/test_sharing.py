"""Threads, loops, forks and pickles, and what is freed when."""

import asyncio
import pickle
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from stand_in import Refusal, once

import coppice
from coppice import ApiError


@pytest.mark.parametrize("name", ["Coppice", "Episode", "Rollout", "Starts"])
def test_a_blocking_class_has_all_that_its_twin_has(name):
    public = {each for each in dir(getattr(coppice, f"Async{name}")) if not each.startswith("_")}
    assert public <= set(dir(getattr(coppice, name)))


def test_threads_and_loops_share_an_episode(server, client):
    episode = client.reset("task")

    async def in_a_loop(number):
        return [episode.step(f"blocking {number}").index, (await episode.aio.step(f"awaited {number}")).index]

    with ThreadPoolExecutor(8) as pool:
        pairs = list(pool.map(lambda number: asyncio.run(in_a_loop(number)), range(8)))
    assert sorted(index for pair in pairs for index in pair) == list(range(16))


def test_hundreds_of_calls_wait_at_once(server, client):
    all_there = threading.Barrier(200, timeout=120)
    server.before = lambda _: all_there.wait()

    async def reset_all():
        return await asyncio.gather(*(client.aio.reset("task") for _ in range(200)))

    assert len({episode.episode_id for episode in asyncio.run(reset_all())}) == 200


def test_a_pickled_episode_goes_on_and_can_still_replay(server, client):
    episode = client.reset("task", on_loss="replay")
    episode.step("a")
    copy = pickle.loads(pickle.dumps(episode))
    server.guests[episode.episode_id].lose(keep=0)
    copy.step("b")
    assert server.guests[episode.episode_id].commands == ["a", "b"]
    with pytest.raises(ApiError) as raised:
        client.episode(episode.episode_id).step("c")
        copy.step("stale")
    assert raised.value.code == "wrong_position"


def test_a_process_closes_its_own_episodes_at_exit(server):
    script = f"""
        import os, sys, coppice
        client = coppice.Coppice({server.url!r}, "key")
        starts = client.starts()
        [member] = starts.fork("of the parent")
        client.reset("detached").detach()
        client.reset("driven", policy={{"type": "noop"}})
        if os.fork() == 0:
            starts.fork("of the parent")[0].step("in the child")
            sys.exit()
        assert os.wait()[1] == 0
        member.step("still open")
        raise RuntimeError("The trainer fails")
    """
    ended = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=120)
    assert ended.stderr.endswith("The trainer fails\n")
    assert len(server.guests) == 6
    assert [guest.request["task"] for guest in server.open_guests()] == ["detached", "driven"]


def test_a_reset_whose_caller_has_left_is_closed(server, client):
    arrived, released, closed = threading.Event(), threading.Event(), threading.Event()
    server.before = once("/episodes", lambda: arrived.set() or released.wait())
    server.after = lambda path: path == "/episodes" or closed.set()

    async def leave():
        resetting = asyncio.create_task(client.aio.reset("task"))
        await asyncio.to_thread(arrived.wait)
        resetting.cancel()
        await asyncio.wait([resetting])

    asyncio.run(leave())
    released.set()
    assert closed.wait(120)
    assert (len(server.guests), server.open_guests()) == (1, [])


def test_members_that_ask_at_once_share_one_set_up(server, client):
    with client.starts(max_steps=3) as starts, ThreadPoolExecutor(16) as pool:
        spellings = [{"id": "a", "verify": "true"}, {"verify": "true", "id": "a"}] * 8
        members = [member for group in pool.map(starts.fork, spellings) for member in group]
    [start] = server.set_ups()
    assert start.request == {"task": spellings[0], "maxSteps": 3, "abandonSeconds": 3600}
    assert {guest.id for guest in server.open_guests()} == {member.episode_id for member in members}
    assert len(members) == 16


def test_the_set_ups_that_were_used_last_are_kept(server, client):
    starts = client.starts(max_kept=2)
    for task in "abacab":
        starts.fork(task)
    states = [(guest.request["task"], guest.is_open) for guest in server.set_ups()]
    assert states == [("a", True), ("b", False), ("c", False), ("b", True)]


def test_a_start_that_is_being_forked_is_freed_only_afterwards(server, client):
    starts = client.starts(max_kept=0)
    server.before = once("/branch", lambda: (starts.fork("other"), starts.close()))
    starts.fork("task")
    assert [guest.is_open for guest in server.set_ups()] == [False, False]


def test_a_start_survives_a_loss_an_end_and_a_failed_set_up(server, client):
    starts = client.starts()
    server.before = once("/episodes", Refusal(422, "The set-up failed"))
    with pytest.raises(ApiError, match="set-up failed"):
        starts.fork("task")
    starts.fork("task")
    server.set_ups()[0].lose(keep=0)
    starts.fork("task")
    assert len(server.set_ups()) == 1
    server.set_ups()[0].is_open = False
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(starts.fork, ["task"] * 4))
    assert len(server.set_ups()) == 2
