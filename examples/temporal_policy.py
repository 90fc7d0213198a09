"""A policy of your own, as a Temporal activity.

Run `pip install temporalio`, then `python3 examples/temporal_policy.py [temporal address]`. While that runs, a rollout
with `--policy activity --task-queue mine` asks it for each step.
"""

import asyncio
import sys
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker


@activity.defn
async def act(turn: dict[str, Any]) -> dict[str, str]:
    if turn["nextIndex"] == 0:
        return {"command": "ls", "message": f"I will look around, for {turn['task']}."}
    last = turn["history"][-1]
    return {"message": f"{last['command']} gave {last['exitCode']}, and I am done."}


async def main() -> None:
    client = await Client.connect(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8401")
    await Worker(client, task_queue="mine", activities=[act]).run()


asyncio.run(main())
