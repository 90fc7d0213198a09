import array
import io
import json
import pickle
import tarfile
import warnings

import pytest
from stand_in import NOW, HangUp, Refusal, once

from coppice import ApiError, BadRequest, Coppice, CoppiceError, CoppiceWarning, Rewound, StepResult, Task


def test_settings_come_from_the_environment_and_have_no_default(server, monkeypatch):
    monkeypatch.delenv("E2B_API_URL", raising=False)
    monkeypatch.setenv("E2B_API_KEY", "key")
    with pytest.raises(CoppiceError, match="E2B_API_URL"):
        Coppice()
    with pytest.raises(CoppiceError, match="http://"):
        Coppice("localhost:3000")
    with pytest.raises(CoppiceError, match="line end"):
        Coppice(server.url, "key\r\n")
    monkeypatch.setenv("E2B_API_URL", f"{server.url}/")
    assert Coppice().reset("task").instruction == "Do it."


def test_a_server_that_never_answered_is_not_waited_for(server, client):
    server.before = once("/episodes", HangUp())
    with pytest.raises(ApiError, match="Nothing answers at") as raised:
        client.reset("task")
    assert raised.value.status == 0

    client.reset("task")
    server.before = once("/episodes", HangUp())
    assert Coppice(server.url, "key").reset("task").instruction == "Do it."


@pytest.mark.parametrize("fault", [HangUp(), Refusal(429, ""), Refusal(503, ""), Refusal(504, "")])
def test_a_repeat_makes_nothing_twice(server, client, fault):
    episode = client.reset("task")
    server.after = once("/episodes", fault)
    client.reset("task")
    server.after = once("/branch", fault)
    episode.branch(2)
    assert len(server.guests) == 4


def test_patience_ends_and_a_refusal_is_not_repeated(server, client):
    server.before = once("/episodes", Refusal(503, "No room"))
    with pytest.raises(ApiError, match="No room"):
        Coppice(server.url, "key", patience_seconds=0).reset("task")
    server.before = once("/episodes", Refusal(400, "maxStep: unknown", error_code="some_code"))
    with pytest.raises(BadRequest) as raised:
        client.reset("task")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.status, copy.code) == ("maxStep: unknown", 400, "some_code")
    assert pickle.loads(pickle.dumps(Rewound("Lost", 1, ["a"]))).lost_commands == ["a"]


def test_an_id_stays_one_part_of_the_path(server, client):
    with pytest.raises(BadRequest):
        client.episode("a/b?c#d")
    assert server.requests[-1][1] == "/episodes/a%2Fb%3Fc%23d"


ROLLOUT = {
    "rolloutId": "r",
    "name": None,
    "state": "completed",
    "policy": "noop",
    "createdAt": NOW,
    "endedAt": NOW,
    **dict.fromkeys(["taskCount", "groupSize", "concurrency"], 1),
    "progress": dict.fromkeys(["total", "finished", "running", "settingUp", "groupsFinished", "retries"], 0)
    | {"outcomes": {}, "meanReward": None},
}


def test_options_change_their_case_and_the_users_own_keys_do_not(server, client):
    own = {"top_p": 1, "policy": {"a_b": None}}
    network = {"install_network": {"deny_out": []}}
    server.canned["/rollouts"] = ROLLOUT
    client.start_rollout(
        [Task(task_id="added", name="n", instruction=""), {"id": "light", "setup": None, "metadata": own}],
        {"type": "agent", "base_url": "u", "apiKey": "k", "parameters": own, "env": own} | network,
        episode={"max_steps": 3},
        tree={"branch_at": {"task_queue": "q"}},
        name=None,
    )
    assert server.requests[-1][2] == {
        "tasks": ["added", {"id": "light", "metadata": own}],
        "policy": {"type": "agent", "baseUrl": "u", "apiKey": "k", "parameters": own, "env": own}
        | {"installNetwork": {"denyOut": []}},
        "episode": {"maxSteps": 3},
        "tree": {"branchAt": {"taskQueue": "q"}},
    }
    client.reset("task").step("\ud83d", completion_token_ids=array.array("i", [7]), extra=own, tools=[own])
    expected = {"command": "\ud83d", "completionTokenIds": [7], "extra": own, "tools": [own]}
    assert server.requests[-1][2] == {**expected, "index": 0, "generation": 0}


def test_a_model_is_told_of_its_own_faults_only(server, client):
    episode = client.reset("task", max_steps=1)
    server.before = once("/steps", Refusal(400, "command: may not hold a NUL byte"))
    assert "NUL" in episode.observe("\0")
    server.before = once("/steps", Refusal(400, "logprobs: must be as many as the ids"))
    with pytest.raises(BadRequest):
        episode.observe("a")
    assert [episode.observe("a"), episode.observe("b")] == ["0", "[The episode takes no more commands.]"]


@pytest.mark.parametrize(
    ("output", "exit_code", "timed_out", "text"),
    [("a", 0, False, "a"), ("a", 2, False, "a\n[exit code 2]"), ("a\n", 9, True, "a\n[timed out]")],
)
def test_the_text_of_a_step(output, exit_code, timed_out, text):
    rest = {"index": 0, "command": "", "omitted_bytes": 0, "duration_ms": 0}
    assert StepResult(output=output, exit_code=exit_code, timed_out=timed_out, **rest).text == text


def result(group, member):
    return {
        **dict.fromkeys(["sandboxId", "reward", "rewards", "error", "trajectory"]),
        "task": "t",
        "episode": "e",
        "outcome": "of_a_newer_server",
        "steps": 0,
        "attempts": 1,
        "group": group,
        "member": member,
        "timings": dict.fromkeys(["setupMs", "agentMs", "gradeMs", "totalMs"], 0),
    }


def test_groups_come_whole_with_one_warning_and_failures_come_last(server, client):
    last = {"results": [result(0, 0)], "cursor": 4, "done": True}
    server.canned = {
        "/rollouts/r": {**ROLLOUT, "warning": "No token ids"},
        "/rollouts/r/results?cursor=0&wait=30": {
            "results": [result(2, 0), result(2, 1), result(1, 0)],
            "errors": ["Group 3 is damaged"],
            "cursor": 3,
            "done": False,
        },
        "/rollouts/r/results?cursor=3&wait=30": last,
    }
    seen = []
    with warnings.catch_warnings(record=True, action="always") as said, pytest.raises(CoppiceError, match="damaged"):
        seen.extend([(each.group, each.reward) for each in group] for group in client.rollout("r").groups())
    assert seen == [[(2, None), (2, None)], [(1, None)], [], [(0, None)]]
    assert [str(each.message) for each in said if each.category is CoppiceWarning] == [
        "No token ids",
        "Group 3 is damaged",
    ]

    assert len(list(client.rollout("r").groups(skip=3))) == 1
    server.canned["/rollouts/r"] = {**ROLLOUT, "state": "failed", "error": "The store refuses"}
    with pytest.raises(CoppiceError, match="store refuses"):
        list(client.rollout("r").groups(skip=3))


def test_a_task_set_goes_whole_with_only_the_variables_that_it_names(server, client, tmp_path, monkeypatch):
    for folder in ("set/.git", "set/own", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "elsewhere/task.toml").write_text('key = "${NAMED:-x}"', encoding="utf-16")
    (tmp_path / "set/linked").symlink_to("../elsewhere")
    (tmp_path / "set/own/link").symlink_to("../../elsewhere")
    monkeypatch.setenv("NAMED", "sent")
    monkeypatch.setenv("UNNAMED", "kept")
    skipped = [{"where": "own", "message": "No task.toml"}]
    task = {"taskId": "i", "name": "linked", "instruction": "Do it."}
    server.canned["/task-sets"] = {"tasks": [task], "skipped": skipped, "notes": []}
    server.before = once("/task-sets", Refusal(429, "Busy"))
    with pytest.warns(CoppiceWarning, match="Skipped own"):
        assert client.add_tasks(tmp_path / "set", skip_invalid=True) == [Task(**task)]
    with tarfile.open(fileobj=io.BytesIO(server.requests[-1][2])) as archive:
        inside = ["", "/linked", "/linked/task.toml", "/own", "/own/link"]
        assert archive.getnames() == [*(f"source/set{name}" for name in inside), "options.json"]
        assert archive.getmember("source/set/own/link").issym()
        options = json.load(archive.extractfile("options.json"))
    assert options == {"skipInvalid": True, "path": str(tmp_path / "set"), "variables": {"NAMED": "sent"}}
    with pytest.raises(FileNotFoundError, match="missing"):
        client.add_tasks(tmp_path / "missing")
