"""Against real VMs. test/long/python.test.js gives a scripted model at MODEL_URL, and one with no ids at BARE_URL."""

import asyncio
import json
import os
import subprocess
import sys
import time

import pytest

from coppice import ApiError, AsyncCoppice, BadRequest, Coppice, CoppiceError, CoppiceWarning

TASK = {
    "id": "count",
    "instruction": "Put 2 lines in log.",
    "setup": ": > log; head -c 8 /dev/urandom | base64 > mark",
    "solution": "seq 2 > log",
    "verify": "test $(wc -l < log) = 2",
    "metadata": {"own_key": 1},
}
CHAT = {"type": "chat", "base_url": os.environ["MODEL_URL"], "model": "scripted"}
coppice = Coppice()


def test_steps_checkpoints_branches_and_sequences():
    with coppice.reset(TASK) as episode:
        tokens = {"prompt_token_ids": [1, 2], "completion_token_ids": [3], "logprobs": [-0.5]}
        first = episode.step("echo a >> log", **tokens, weights_version="v1", extra={"own_key": 2})
        assert episode.result(0) == first
        with pytest.raises(BadRequest, match="logprobs"):
            episode.observe("true", **{**tokens, "logprobs": [-1, -1]})
        episode.step("echo b >> log", prompt_token_ids=[1, 2, 3, 4], completion_token_ids=[5], logprobs=[-1])
        assert 2 in episode.checkpoint("durable").checkpoints
        with episode.branch(1, step=1)[0] as branch:
            assert [branch.sequences(each)[0].loss_mask for each in ("keep", "mask")] == [[0, 0, 1], [0, 0, 0]]
            assert branch.step("cat log").output == "a\n"
            assert branch.step("sleep 600", timeout_seconds=1).timed_out
            assert branch.describe().parent.episode_id == episode.episode_id
        assert [episode.grade(1).reward, episode.grade().reward] == [0, 1]
        [sequence] = episode.sequences()
    assert (sequence.token_ids, sequence.loss_mask) == ([1, 2, 3, 4, 5], [0, 0, 1, 0, 1])
    assert (sequence.logprobs[2], sequence.reward, sequence.metadata) == (-0.5, 1, {"own_key": 1})
    assert (sequence.turns[0].weights_version, sequence.turns[0].extra) == ("v1", {"own_key": 2})


def test_members_share_a_set_up_until_it_is_closed():
    async def main():
        client = AsyncCoppice()
        async with client.starts() as starts:

            async def member():
                [episode] = await starts.fork(TASK)
                async with episode:
                    return (await episode.step("cat mark")).output, (await episode.describe()).parent.episode_id

            first, second = await asyncio.gather(member(), member())
            assert first == second
            await (await client.episode(first[1])).close()
            mark, start_id = await member()
            assert mark != first[0]
        assert (await (await client.episode(start_id)).describe()).state == "closed"

    asyncio.run(main())


@pytest.mark.parametrize(("ending", "options"), [("raise SystemExit", {}), ("os._exit(0)", {"abandon_seconds": 5})])
def test_an_episode_that_is_never_closed_is_freed(ending, options):
    reset = f"coppice.Coppice().reset({TASK!r}, **{options!r})"
    script = f"import os, coppice; print({reset}.episode_id, flush=True); {ending}"
    episode = coppice.episode(subprocess.check_output([sys.executable, "-c", script], text=True).strip())
    assert (episode.wait() if options else episode.describe()).state == "closed"


def test_a_task_file_with_a_byte_order_mark_and_a_bad_line(tmp_path):
    file = tmp_path / "tasks.jsonl"
    file.write_bytes(f'\ufeff{json.dumps(TASK)}\r\n\r\n{{"id": "bad"}}\r\n'.encode())
    with pytest.raises(BadRequest, match=r"tasks\.jsonl"):
        coppice.add_tasks(file)
    with pytest.warns(CoppiceWarning, match="Skipped"):
        [task] = coppice.add_tasks(file, skip_invalid=True)
    assert (task.name, task.instruction) == ("count", TASK["instruction"])
    assert coppice.add_tasks([TASK]) == [task]


def test_a_policy_drives_an_episode():
    assert coppice.reset(TASK, policy={"type": "oracle"}).wait().grade.reward == 1


def test_a_rollout_is_paused_resumed_and_read():
    rollout = coppice.start_rollout([TASK], policy=CHAT, group_size=2, name="from Python")
    rollout.pause()
    # A rollout that is still checking its tasks shows the pause only afterwards.
    while (state := rollout.describe().state) == "running":
        time.sleep(0.2)
    assert state == "paused"
    rollout.resume(weights_version="v2")
    [group] = rollout.groups()
    assert [(result.member, result.reward) for result in group] == [(0, 1), (1, 1)]
    sequences = asyncio.run(AsyncCoppice().rollout(rollout.rollout_id).sequences())
    assert {(each.episode, each.turns[-1].weights_version) for each in sequences} == {(r.episode, "v2") for r in group}
    assert coppice.rollouts()[0].name == "from Python"


def test_a_tree():
    results = coppice.start_rollout([TASK], CHAT, group_size=2, tree={"branch_at": "random", "seed": 1}).results()
    [branch] = [result for result in results if result.lineage]
    assert {branch.episode, branch.lineage[0].episode} == {result.episode for result in results}
    assert (branch.nodes[0].leaves, branch.nodes[0].mean_reward) == (2, 1)


def test_a_model_server_with_no_ids_is_warned_of():
    rollout = coppice.start_rollout([TASK], {**CHAT, "base_url": os.environ["BARE_URL"]})
    with pytest.warns(CoppiceWarning, match="token ids"), pytest.raises(CoppiceError, match="no promptTokenIds"):
        rollout.sequences()


def test_a_rollout_is_cancelled():
    rollout = coppice.start_rollout([{**TASK, "solution": "sleep 600"}], {"type": "oracle"})
    rollout.cancel()
    rollout.results()
    assert rollout.describe().state == "cancelled"
    with pytest.raises(ApiError, match="not found"):
        coppice.rollout("nosuchrollout0000000").describe()
