"""verl's own workers read the YAML, make the loop and post-process its output. Only the token server is scripted."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

import hydra
import numpy as np
import pytest
import transfer_queue
import verl
from cluster import READ_TOKEN, RIGHT, TASK, TOKEN, WRONG, await_sandboxes, get, kill_every_vm
from scripted_model import logprobs_of, sample, save_model
from verl.experimental.agent_loop import AgentLoopWorker
from verl.protocol import DataProto
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.rollout.replica import TokenOutput

from coppice import ApiError, AsyncEpisode, NoReward

pytestmark = pytest.mark.anyio
LOOPS = """
- name: coppice
  _target_: coppice.verl.AgentLoop
  episode:
    checkpoint_every: 0
"""
SYSTEM = [{"role": "system", "content": "Use the shell."}]


class TokenServer:
    """Each new member takes the next script. A turn is a list of commands, or a function that gives one."""

    def __init__(self, tokenizer, scripts):
        self.tokenizer, self.scripts = tokenizer, [list(script) for script in scripts]
        self.members = {}

    async def generate(self, request_id, prompt_ids, **_):
        if request_id not in self.members:
            self.members[request_id] = SimpleNamespace(script=self.scripts.pop(0), sampled=[])
        member = self.members[request_id]
        turn = member.script.pop(0) if member.script else []
        ids = sample(self.tokenizer, *(turn() if callable(turn) else turn))
        member.sampled += ids
        return TokenOutput(token_ids=ids, log_probs=logprobs_of(ids))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "loops.yaml").write_text(LOOPS)
    yield SimpleNamespace(folder=folder, tokenizer=save_model(folder))
    # Only the one start is kept, and the package closes that at exit.
    await_sandboxes(1)


def config_of(model, *settings):
    rollout = [
        "name=vllm",
        "n=3",
        "prompt_length=512",
        "response_length=1024",
        "calculate_log_probs=true",
        "multi_turn.max_parallel_calls=2",
        "agent.default_agent_loop=coppice",
        f"agent.agent_loop_config_path={model.folder}/loops.yaml",
        *settings,
    ]
    overrides = [f"actor_rollout_ref.model.path={model.folder}", *(f"actor_rollout_ref.rollout.{s}" for s in rollout)]
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return hydra.compose("ppo_trainer", overrides)


async def generate(model, scripts, *settings, row=None):
    server = TokenServer(model.tokenizer, scripts)
    row = row or {"raw_prompt": SYSTEM, "task": TASK}
    columns = {name: np.fromiter([value] * len(scripts), dtype=object) for name, value in row.items()}
    worker = AgentLoopWorker(config_of(model, *settings), server)
    return await worker.generate_sequences(DataProto(non_tensor_batch=columns)), server


def rewards_of(output):
    return output.batch["rm_scores"].sum(dim=1).tolist()


async def test_a_group_forks_from_one_set_up_and_keeps_its_sampled_ids(model):
    scripts = [[[READ_TOKEN], [WRONG, RIGHT]], [[READ_TOKEN], [RIGHT, WRONG]], [[READ_TOKEN], ["\0"], [RIGHT]]]
    output, server = await generate(model, scripts)
    assert sorted(rewards_of(output)) == [0, 1, 1]
    trained, observed = [], []
    for member in output.batch:
        is_sampled = member["response_mask"].bool()
        trained.append(member["responses"][is_sampled].tolist())
        observed.append(model.tokenizer.decode(member["responses"][~is_sampled]))
        assert member["rollout_log_probs"][is_sampled].tolist() == logprobs_of(trained[-1])
        assert re.search(
            f'"bash".*Use the shell.*{TASK["instruction"]}', model.tokenizer.decode(member["prompts"]), re.S
        )
    assert sorted(trained) == sorted(member.sampled for member in server.members.values())
    assert len({re.search(TOKEN, text)[0] for text in observed}) == 1
    assert sum("The command was not run" in text for text in observed) == 1
    episodes = [get(f"/coppice/v1/episodes/{each}") for each in output.non_tensor_batch["episode_id"]]
    assert [episode["grade"]["reward"] for episode in episodes] == rewards_of(output)
    assert len({episode["parent"]["episodeId"] for episode in episodes}) == 1
    assert {episode["state"] for episode in episodes} == {"closed"}


async def test_limits_of_turns_and_length_end_a_member_which_is_still_graded(model):
    output, _ = await generate(model, [[[RIGHT], [WRONG], [WRONG]]], "multi_turn.max_assistant_turns=2")
    assert rewards_of(output) == [1]
    asked = [{"role": "user", "content": "My own words."}]
    row = {"raw_prompt": asked, "task": TASK}
    output, _ = await generate(model, [[[RIGHT], [f"{WRONG} #{'x' * 200}"]]], "response_length=200", row=row)
    assert rewards_of(output) == [1]
    assert output.batch["attention_mask"][0, 512:].tolist() == [1] * 200
    assert TASK["instruction"] not in model.tokenizer.decode(output.batch["prompts"][0])


async def test_a_member_goes_on_after_its_vm_is_lost(model):
    output, _ = await generate(model, [[["word=hello"], lambda: kill_every_vm() or ["echo $word > /tmp/f"]]])
    assert rewards_of(output) == [1]
    assert get(f"/coppice/v1/episodes/{output.non_tensor_batch['episode_id'][0]}")["generation"] > 0


async def test_the_default_trainers_worker_leaves_out_members_with_no_reward(model, monkeypatch, caplog):
    step = AsyncEpisode.step

    async def step_or_fail(episode, command, **options):
        if command == "meet an outage":
            raise ApiError(503, {"message": "The cluster is down"})
        return await step(episode, command, **options)

    # The queue would need a Ray cluster, so what the worker puts there is kept here.
    stored = []

    async def put(keys, fields, **_):
        stored.append(fields)

    monkeypatch.setattr(AsyncEpisode, "step", step_or_fail)
    monkeypatch.setattr(transfer_queue, "init", lambda: None)
    monkeypatch.setattr(transfer_queue, "async_kv_put", lambda **_: asyncio.sleep(0))
    monkeypatch.setattr(transfer_queue, "async_kv_batch_put", put)
    server = TokenServer(model.tokenizer, [[[RIGHT]], [], [[WRONG], ["meet an outage"]]])
    worker = AgentLoopWorkerTQ.__ray_actor_class__(config_of(model), server)
    row = {"uid": "group", "index": 0, "raw_prompt": SYSTEM, "task": TASK}
    await worker.generate_sequences(get_tensordict({name: [value] for name, value in row.items()}, {"global_steps": 1}))
    await asyncio.gather(*worker.background_tasks)
    assert [fields["rm_scores"][0].sum().item() for fields in stored] == [1]
    assert {record.exc_info[0] for record in caplog.records if record.exc_info} == {NoReward, ApiError}


async def test_the_older_worker_fails_loudly_for_no_reward_or_no_task(model):
    with pytest.raises(NoReward, match="verifier_error"):
        await generate(model, [[]])
    with pytest.raises(ValueError, match="column `task`"):
        await generate(model, [[]], row={"raw_prompt": SYSTEM})
