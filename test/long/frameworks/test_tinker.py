"""The cookbook's own rollouts and data processing drive the adapter. Only the sampler is scripted."""

import json
import pickle
import re
from types import SimpleNamespace

import pytest
from cluster import READ_TOKEN, RIGHT, TASK, TOKEN, WRONG, await_sandboxes, kill_every_vm
from scripted_model import logprobs_of, sample, save_model
from tinker_cookbook.completers import TokenCompleter, TokensWithLogprobs
from tinker_cookbook.exceptions import AllTrajectoriesFailedError
from tinker_cookbook.rl.data_processing import compute_advantages, trajectory_to_data
from tinker_cookbook.rl.rollout_settings import with_rollout_settings
from tinker_cookbook.rl.rollout_strategy import RetryOnFailure
from tinker_cookbook.rl.rollouts import do_group_rollout

from coppice import ApiError, AsyncEpisode, BadRequest
from coppice.tinker import DatasetBuilder, EnvGroupBuilder

pytestmark = pytest.mark.anyio


class Sampler(TokenCompleter):
    """Each new member takes the next script. A turn is a list of commands, or a function that gives one."""

    def __init__(self, tokenizer, scripts):
        self.tokenizer, self.scripts = tokenizer, scripts
        self.members = 0

    async def __call__(self, model_input, stop, **_):
        # A comment in each command tells later turns whose history they see.
        marks = re.findall(r"#member (\d+)", self.tokenizer.decode(model_input.to_ints()))
        member = int(marks[0]) if marks else self.members
        self.members += not marks
        turn = [*self.scripts[member], []][len(marks)]
        commands = list(turn() if callable(turn) else turn)
        if commands:
            commands[-1] += f" #member {member}"
        ids = sample(self.tokenizer, *commands)
        return TokensWithLogprobs(ids, logprobs_of(ids))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    names = {"model_name": str(folder), "renderer_name": "qwen3_instruct"}
    return SimpleNamespace(tokenizer=save_model(folder), names=names)


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    await_sandboxes(0)


def roll_out(model, scripts, task=TASK, **options):
    builder = EnvGroupBuilder(task, group_size=len(scripts), **model.names, **options)
    return do_group_rollout(builder, Sampler(model.tokenizer, scripts))


async def test_a_configurations_group_forks_from_one_set_up_and_becomes_training_data(model, tmp_path):
    file = tmp_path / "tasks.jsonl"
    file.write_text("".join(json.dumps({**TASK, "id": name}) + "\n" for name in "abc"))
    sizes = {"groups_per_batch": 2, "group_size": 2}
    train, test = await DatasetBuilder(tasks=str(file), test_tasks=str(file), **sizes, **model.names)()
    builders = [builder for index in range(len(train)) for builder in train.get_batch(index)]
    assert (len(train), sorted(builder.task.name for builder in builders)) == (2, ["a", "b", "c"])
    assert test.get_batch(0)[0].group_size == 1

    builder = pickle.loads(pickle.dumps(builders[0]))
    scripts = [[[READ_TOKEN], [WRONG, RIGHT]], [[READ_TOKEN], [RIGHT, WRONG]]]
    group = await do_group_rollout(builder, Sampler(model.tokenizer, scripts))
    assert pickle.loads(pickle.dumps(builder)) == builders[0]
    [advantages] = compute_advantages([group])
    assert sorted(zip(group.get_total_rewards(), advantages.tolist(), strict=True)) == [(0, -0.5), (1, 0.5)]
    seen = [model.tokenizer.decode(each.transitions[-1].ob.to_ints()) for each in group.trajectories_G]
    assert all(TASK["instruction"] in text for text in seen)
    assert len({re.search(TOKEN, text)[0] for text in seen}) == 1
    for trajectory, advantage in zip(group.trajectories_G, advantages.tolist(), strict=True):
        trained = []
        for datum in trajectory_to_data(trajectory, advantage):
            columns = [datum.loss_fn_inputs[name].data for name in ("mask", "target_tokens", "logprobs", "advantages")]
            trained += [rest for mask, *rest in zip(*columns, strict=True) if mask]
        sampled = [each for transition in trajectory.transitions for each in transition.ac.tokens]
        assert trained == [[*pair, advantage] for pair in zip(sampled, logprobs_of(sampled), strict=True)]


async def test_members_with_no_reward_are_left_out(model, monkeypatch):
    step = AsyncEpisode.step

    async def step_or_fail(episode, command, **options):
        if command.startswith("meet an outage"):
            raise ApiError(503, {"message": "The cluster is down"})
        return await step(episode, command, **options)

    monkeypatch.setattr(AsyncEpisode, "step", step_or_fail)
    group = await roll_out(model, [[[RIGHT]], [[RIGHT], [RIGHT], [WRONG]], [], [["meet an outage"]]], max_turns=2)
    assert group.get_total_rewards() == [1, 1]
    assert sorted(error.error_type for error in group.rollout_errors) == ["ApiError", "NoReward"]


async def test_a_member_goes_on_after_its_vm_is_lost(model):
    script = [["word=hello"], lambda: kill_every_vm() or ["echo $word > /tmp/f"]]
    group = await roll_out(model, [script], episode={"checkpoint_every": 0})
    assert group.get_total_rewards() == [1]


async def test_a_strategy_that_retries_gets_new_members_and_all_are_freed(model):
    builder = with_rollout_settings(EnvGroupBuilder(TASK, group_size=1, **model.names), strategy=RetryOnFailure())
    group = await do_group_rollout(builder, Sampler(model.tokenizer, [[], [[RIGHT]]]))
    assert (group.get_total_rewards(), len(group.rollout_errors)) == ([1], 1)


async def test_a_failed_set_up_skips_its_group_and_a_users_mistake_ends_the_run(model):
    with pytest.raises(AllTrajectoriesFailedError, match="no such luck"):
        await roll_out(model, [[]], {**TASK, "setup": "echo no such luck; false"})
    with pytest.raises(BadRequest, match="maxSteps"):
        await roll_out(model, [[]], episode={"max_steps": -1})
