import asyncio
import os
import random
import threading

import pytest
from stand_in import HangUp, Refusal, once

from coppice import ApiError, CoppiceWarning, EpisodeOver, NoReward, Rewound


def started(server, client, *commands, **options):
    episode = client.reset("task", **options)
    for command in commands:
        episode.step(command)
    return episode, server.guests[episode.episode_id]


def test_a_loss_says_what_was_undone_and_the_episode_goes_on(server, client):
    episode, guest = started(server, client, "a", "b", "c")
    sandbox_id = episode.sandbox_id
    guest.lose(keep=1)
    with pytest.raises(Rewound, match="was lost") as raised:
        episode.step("never")
    assert (raised.value.next_index, raised.value.lost_commands) == (1, ["b", "c"])
    assert episode.sandbox_id != sandbox_id
    assert episode.step("d").index == 1
    assert guest.commands == ["a", "d"]


def test_a_replay_sends_the_tokens_as_they_were(server, client):
    episode, guest = started(server, client, on_loss="replay")
    ids = [1, 2]
    episode.step("a", prompt_token_ids=ids)
    ids.append(3)
    guest.lose(keep=0)
    assert episode.grade().reward == 1
    assert guest.steps[0][0] == {"command": "a", "promptTokenIds": [1, 2], "index": 0, "generation": 1}


def test_a_replay_that_differs_withholds_the_reward_of_all_that_follows_it(server, client):
    episode, guest = started(server, client, "a", "random", on_loss="replay")
    guest.lose(keep=0)
    with pytest.warns(CoppiceWarning, match="replayed step"):
        grade = episode.grade()
    assert (grade.reward, grade.rewards, grade.outcome) == (None, None, "infrastructure_error")
    with pytest.raises(NoReward, match=r"step 1 .* gave 1"):
        grade.require_reward()
    [divergence] = episode.divergences
    assert divergence.seen.output != divergence.replayed.output
    assert [episode.branch(1, step)[0].grade().reward for step in (1, 2)] == [1, None]
    assert episode.grade(1).reward == 1

    sequence = dict.fromkeys(["group", "member", "metadata"]) | {"episode": "e", "task": "t", "part": 0, "turns": []}
    sequence |= {"tokenIds": [1], "lossMask": [1], "logprobs": [0], "reward": 1, "rewards": {}, "outcome": "completed"}
    server.canned[f"/episodes/{guest.id}/sequences?inherited=keep"] = {"sequences": [sequence]}
    assert episode.sequences()[0].reward is None
    guest.outcome = "agent_error"
    assert episode.grade().reward == 1


def test_a_replay_that_hits_a_limit_withholds_the_reward(server, client):
    episode, guest = started(server, client, "a", "b", on_loss="replay")
    guest.lose(keep=0)
    guest.request["maxSteps"] = 1
    with pytest.warns(CoppiceWarning):
        assert episode.grade().reward is None
    assert [(each.seen.command, each.replayed) for each in episode.divergences] == [("b", None)]


def test_steps_that_this_client_never_saw_cannot_be_replayed(server, client):
    _, guest = started(server, client, "a")
    found = client.episode(guest.id, on_loss="replay")
    guest.lose(keep=0)
    with pytest.raises(Rewound):
        found.grade()


def test_a_branch_that_starts_further_back_catches_up(server, client):
    episode, _ = started(server, client, "a", "b", on_loss="replay")
    add = server.add
    server.add = lambda guest: guest.lose(keep=1) or add(guest)
    [branch] = episode.branch()
    branch.step("c")
    assert server.guests[branch.episode_id].commands == ["a", "b", "c"]


@pytest.mark.parametrize("on_loss", ["raise", "replay"])
def test_a_step_that_outlives_a_loss_is_not_taken_twice(server, client, on_loss):
    episode, guest = started(server, client, on_loss=on_loss)

    def lose_and_hang_up():
        guest.lose(keep=1)
        raise HangUp

    server.after = once("/steps", lose_and_hang_up)
    assert episode.step("a").index == 0
    assert (guest.commands, episode.next_index) == (["a"], 1)


def test_a_replayed_step_whose_answer_is_lost_is_still_compared(server, client):
    episode, guest = started(server, client, "random", on_loss="replay")

    def lose_and_hang_up():
        guest.lose(keep=1)
        raise HangUp

    guest.lose(keep=0)
    server.after = once("/steps", lose_and_hang_up)
    with pytest.warns(CoppiceWarning):
        assert episode.grade().reward is None


def test_a_cancelled_step_is_finished_before_the_next(server, client):
    episode, guest = started(server, client)
    arrived, released = threading.Event(), threading.Event()
    server.after = once("/steps", lambda: arrived.set() or released.wait())

    async def cancel():
        stepping = asyncio.create_task(episode.aio.step("same"))
        await asyncio.to_thread(arrived.wait)
        stepping.cancel()
        await asyncio.wait([stepping])

    asyncio.run(cancel())
    assert episode.step("same").index == 1
    released.set()
    assert guest.commands == ["same", "same"]


def test_a_step_that_ends_the_episode_is_told_from_a_failure_of_the_cluster(server, client):
    episode, guest = started(server, client)

    def fail(_):
        raise Refusal(500, "The store refuses")

    server.before = fail
    with pytest.raises(ApiError, match="store refuses"):
        episode.observe("a")
    server.before = once("/steps", Refusal(500, "Its guest went down 3 times"))
    guest.is_open = False
    with pytest.raises(EpisodeOver):
        episode.step("a")


@pytest.mark.parametrize("on_loss", ["raise", "replay"])
@pytest.mark.parametrize("run", range(3))
def test_the_guest_has_exactly_what_the_caller_was_told_under_random_faults(server, client, on_loss, run):
    dice = random.Random(f"{os.environ.get('TEST_SEED', 1)} {run}")
    episode, guest = started(server, client, on_loss=on_loss)

    def fault(_):
        if dice.random() < 0.1:
            guest.lose(keep=max(0, len(guest.steps) - dice.randrange(3)))
        if dice.random() < 0.03:
            raise dice.choice([HangUp(), Refusal(504, "Unknown")])

    server.before = server.after = fault
    told = []
    for number in range(25):
        try:
            assert episode.step(str(number)).index == len(told)
            told.append(str(number))
        except Rewound as lost:
            assert on_loss == "raise"
            assert lost.lost_commands == told[lost.next_index :]
            del told[lost.next_index :]
    server.before = server.after = lambda _: None
    try:
        assert episode.grade().reward == 1
    except Rewound as lost:
        del told[lost.next_index :]
    assert guest.commands == told
