"""The shortest use of a real cluster."""

import pytest

from coppice import BadRequest, Coppice

TASK = {"id": "greet", "instruction": "Write hello to greeting.", "verify": "grep -qx hello greeting"}


def test_an_episode():
    coppice = Coppice()
    with pytest.raises(BadRequest, match="maxStep"):
        coppice.reset(TASK, max_step=1)
    with coppice.reset(TASK, max_steps=1) as episode:
        assert episode.instruction == TASK["instruction"]
        assert "NUL" in episode.observe("\0")
        seen = episode.step("echo hello > greeting; echo -n é; false", prompt_token_ids=[1], completion_token_ids=[2])
        assert (
            seen.text == "é\n[exit code 1]" == episode.trajectory()["steps"][1]["observation"]["results"][0]["content"]
        )
        assert "no more commands" in episode.observe("true")
        assert episode.grade().reward == 1
    assert coppice.episode(episode.episode_id).describe().state == "closed"
