"""Loses its host in the middle of an episode, and with it the set-up that later episodes fork from."""

import asyncio

from coppice import Coppice
from coppice.trl import EnvironmentFactory, dataset

coppice = Coppice()
task = {"id": "write", "instruction": "Write f.", "setup": "echo 0 > f", "verify": "test $(paste -sd, f) = 0,1,2"}
[row] = dataset(coppice.add_tasks([task]))
environment = EnvironmentFactory(coppice, checkpoint_seconds=0)()

environment.reset(**row)
asyncio.run(environment.bash("echo 1 >> f"))
input("Lose the host\n")
assert asyncio.run(environment.bash("echo 2 >> f; cat f")) == "0\n1\n2\n"
assert coppice.episode(environment.episode_id).describe().generation > 0
assert environment.get_reward() == 1

environment.reset(**row)
assert asyncio.run(environment.bash("cat f")) == "0\n"
assert environment.get_reward() == 0
