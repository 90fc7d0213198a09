"""Takes steps, and waits for a line while test/long/python.test.js does away with the host."""

import asyncio

import pytest

from coppice import AsyncCoppice, Coppice, CoppiceWarning, Rewound

TASK = {"id": "count", "instruction": "Put 3 lines in log.", "verify": "test $(wc -l < log) = 3"}
OPTIONS = {"checkpoint_seconds": 0, "idle_seconds": 0}

told = Coppice().reset(TASK, **OPTIONS)
replayed = asyncio.run(AsyncCoppice().reset(TASK, on_loss="replay", **OPTIONS))
diverging = Coppice().reset(TASK, on_loss="replay", **OPTIONS)


async def begin(episode, second):
    await episode.step("echo kept >> log")
    await episode.checkpoint("durable")
    await episode.step(second)


asyncio.run(begin(told.aio, "echo lost >> log"))
asyncio.run(begin(replayed, "echo again | tee -a log"))
asyncio.run(begin(diverging.aio, "head -c 8 /dev/urandom | base64 | tee -a log"))
lost_sandbox = told.sandbox_id
print("Lose the host", flush=True)
input()

with pytest.raises(Rewound) as raised:
    told.step("echo never >> log")
assert (raised.value.next_index, raised.value.lost_commands) == (1, ["echo lost >> log"])
assert told.step("cat log").output == "kept\n"
assert told.sandbox_id == told.describe().sandbox_id != lost_sandbox

assert asyncio.run(replayed.step("echo last >> log; cat log")).output == "kept\nagain\nlast\n"
assert asyncio.run(replayed.describe()).generation == 1
assert asyncio.run(replayed.grade()).reward == 1

with pytest.warns(CoppiceWarning, match="replayed step"):
    diverging.step("echo last >> log")
grade = diverging.grade()
assert (grade.reward, grade.outcome) == (None, "infrastructure_error")
assert "The verifier gave 1" in grade.error
