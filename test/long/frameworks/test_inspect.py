"""Inspect's own self-check and `eval`. Nothing here imports the adapter before Inspect has found it by its name."""

import re
import sys

import anyio
import pytest
from cluster import READ_TOKEN, TASK, TOKEN, await_sandboxes, get, kill_every_vm
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import SandboxEnvironmentSpec, SandboxTimeoutError, sandbox
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.limits import override_max_exec_output_size
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

pytestmark = pytest.mark.anyio
Environment = registry_find_sandboxenv("coppice")
Config = sys.modules["coppice.inspect"].Config

# Root may read and write any file, as it may in Inspect's Docker sandbox.
NEED_A_PLAIN_USER = {
    "test_read_file_not_allowed",
    "test_write_text_file_without_permissions",
    "test_write_binary_file_without_permissions",
}
DOCKERFILE = """FROM localhost/coppice/base
USER root
WORKDIR /work
ENV GREETING=hello
COPY note .
COPY --chmod=755 adduser /usr/local/sbin/
ENTRYPOINT ["/bin/sh", "-c", "cat /proc/sys/kernel/random/uuid > /tmp/token; exec sleep infinity"]
"""


@pytest.fixture(scope="module")
def dockerfile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("context")
    (folder / "note").write_text("copied\n")
    # Debian's own is in Perl, and in an emulated guest can miss the 10 s that the self-check gives it.
    (folder / "adduser").write_text('#!/bin/sh\nexec useradd --create-home "$4"\n')
    (folder / "my.Dockerfile").write_text(DOCKERFILE)
    return str(folder / "my.Dockerfile")


class TestOneSandbox:
    @pytest.fixture(scope="class")
    async def sandboxes(self, dockerfile):
        opened = {}
        for user, config in {"root": dockerfile, "user": "base"}.items():
            await Environment.task_init("check", config)
            opened[user] = (await Environment.sample_init("check", config, {}))["default"]
        yield opened
        await Environment.sample_cleanup("check", None, opened, False)
        await Environment.task_cleanup("check", None, True)
        await_sandboxes(0)

    @pytest.mark.parametrize("check", self_check.__all__)
    async def test_self_check(self, sandboxes, check):
        await getattr(self_check, check)(sandboxes["user" if check in NEED_A_PLAIN_USER else "root"])

    async def test_the_image_gives_user_folder_variables_and_files(self, sandboxes):
        result = await sandboxes["root"].exec(["sh", "-c", "whoami; pwd; echo $GREETING; cat note"])
        assert result.stdout.split() == ["root", "/work", "hello", "copied"]

    async def test_output_is_bounded_and_input_may_go_unread(self, sandboxes):
        with override_max_exec_output_size(10):
            result = await sandboxes["root"].exec(["seq", "100000"], input=b"x" * (3 << 20))
        assert (result.success, result.stdout) == (True, "99\n100000\n")

    async def test_text_stays_text(self, sandboxes):
        name = "-é $(touch made) 'x'\n"
        await sandboxes["root"].write_file(f"{name}/{name}", "a\r\nb")
        assert await sandboxes["root"].read_file(f"{name}/{name}") == "a\r\nb"
        assert (await sandboxes["root"].exec(["ls", "--literal"], cwd=name)).stdout == f"{name}\n"
        missing = await sandboxes["root"].exec([f"{name}absent"])
        assert (missing.returncode, "not found" in missing.stderr) == (127, True)
        assert not (await sandboxes["root"].exec(["test", "-e", "made"])).success

    async def test_a_background_job_outlives_its_command(self, sandboxes):
        await sandboxes["root"].exec(["sh", "-c", "sleep 7001 >/dev/null 2>&1 &"], timeout=60)
        assert (await sandboxes["root"].exec(["pgrep", "-fx", "sleep 7001"])).success

    async def test_a_command_that_is_cancelled_or_times_out_is_killed(self, sandboxes):
        async def until_it(runs):
            with anyio.fail_after(120):
                while (await sandboxes["root"].exec(["pgrep", "-fx", "sleep 7002"])).success != runs:
                    await anyio.sleep(0.3)

        async with anyio.create_task_group() as group:
            group.start_soon(sandboxes["root"].exec, ["sleep", "7002"])
            await until_it(runs=True)
            group.cancel_scope.cancel()
        await until_it(runs=False)
        with pytest.raises(SandboxTimeoutError):
            await sandboxes["root"].exec(["sleep", "7002"], timeout=1)
        await until_it(runs=False)


@scorer(metrics=[accuracy()])
def has_greeted_once():
    async def score(state, target):
        is_right = await sandbox().read_file("/tmp/f") == f"{target.text}\n"
        return Score(value=CORRECT if is_right else INCORRECT)

    return score


def run_eval(tmp_path, spec, steps=(), **options):
    def answer(messages, *_):
        if messages[-1].role == "tool":
            output = ModelOutput.from_content("mockllm", messages[-1].text)
        else:
            output = ModelOutput.for_tool_call("mockllm", "bash", {"command": f"cat /tmp/word >> /tmp/f; {READ_TOKEN}"})
        # Without this, the mock downloads a tokenizer to count with.
        output.usage = ModelUsage()
        return output

    sample = Sample("Greet.", target="hello", files={"/tmp/word": "hello"}, setup="echo >> /tmp/word")
    task = Task([sample], solver=[use_tools(bash()), *steps, generate()], scorer=has_greeted_once(), sandbox=spec)
    model = get_model("mockllm/model", custom_outputs=answer)
    [log] = eval(task, model=model, log_dir=str(tmp_path), display="none", **options)
    return read_eval_log(log.location)


@pytest.mark.parametrize("source", ["template", "dockerfile"])
def test_epochs_fork_from_one_start(tmp_path, dockerfile, source):
    spec = SandboxEnvironmentSpec("coppice", dockerfile if source == "dockerfile" else Config(setup=TASK["setup"]))
    log = run_eval(tmp_path, spec, epochs=3)
    assert log.status == "success", log.error
    assert [sample.scores["has_greeted_once"].value for sample in log.samples] == [CORRECT] * 3
    assert len({re.search(TOKEN, sample.output.completion)[0] for sample in log.samples}) == 1
    assert log.eval.sandbox == spec
    await_sandboxes(0)


def test_a_sample_whose_vm_is_lost_is_not_scored_but_tried_again(tmp_path):
    losses = [kill_every_vm]

    @solver
    def lose_once():
        async def solve(state, _generate):
            if losses:
                losses.pop()()
            return state

        return solve

    [sample] = run_eval(tmp_path, "coppice", [lose_once()], retry_on_error=1).samples
    assert sample.scores["has_greeted_once"].value == CORRECT
    assert ["sandbox was lost" in retry.message for retry in sample.error_retries] == [True]
    await_sandboxes(0)


@pytest.mark.parametrize("internet", [False, True])
def test_a_sandbox_is_kept_on_request_and_has_the_network_of_its_config(tmp_path, dockerfile, internet):
    for config in (Config(internet=internet), Config(dockerfile=dockerfile, internet=internet)):
        run_eval(tmp_path, SandboxEnvironmentSpec("coppice", config), sandbox_cleanup=False)
        await_sandboxes(1)
        kept = get(f"/sandboxes/{get('/v2/sandboxes')[0]['sandboxID']}")
        anyio.run(Environment.cli_cleanup, kept["metadata"]["coppice.episodeId"])
        await_sandboxes(0)
        assert kept.get("network", {}).get("denyOut", []) == ([] if internet else ["0.0.0.0/0"])


@pytest.mark.parametrize(("config", "cause"), [("compose.yaml", "no Compose"), ("absent", "absent")])
def test_a_config_that_cannot_be_used_is_named(tmp_path, config, cause):
    assert cause in run_eval(tmp_path, ("coppice", config)).error.message
