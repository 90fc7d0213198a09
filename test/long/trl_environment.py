"""The environments, called as GRPOTrainer calls them, with what a tiny model would never write."""

import asyncio
import time
import unittest

from coppice import BadRequest, Coppice
from coppice.trl import EnvironmentFactory, dataset

coppice = Coppice()
tasks = coppice.add_tasks(
    [
        {"id": "write", "instruction": "Write f.", "verify": "test -e f"},
        {"id": "no-start", "instruction": "Wait.", "setup": "exit 1", "verify": "true"},
    ]
)
write, no_start = dataset(tasks)
factory = EnvironmentFactory(coppice, max_steps=3)


def reset(row, make=factory):
    environment = make()
    environment.reset(**row)
    return environment


def turn(environment, *commands):
    async def call_all():
        return await asyncio.gather(*(environment.bash(command) for command in commands), return_exceptions=True)

    return asyncio.run(call_all())


def state_of(episode_id):
    return coppice.episode(episode_id).describe().state


class Environments(unittest.TestCase):
    def test_rows(self):
        [row] = dataset(tasks[:1], system_prompt="Be brief.")
        prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Write f."}]
        assert row == {"prompt": prompt, "task_id": tasks[0].task_id, "task_name": "write"}

    def test_calls_of_a_turn_run_in_order_and_the_limit_keeps_the_reward(self):
        environment = reset(write)
        seen = turn(environment, "sleep 1; echo é > f", "cat f", "false", "rm f")
        assert seen == ["", "é\n", "[exit code 1]", "[The episode takes no more commands.]"], seen
        assert [environment.get_reward(), environment.get_reward()] == [1, 1]
        assert state_of(environment.episode_id) == "closed"

    def test_a_model_cannot_escape_its_reward_by_a_bad_command(self):
        environment = reset(write)
        turn(environment, "#" * 200_000, "echo \0", "echo \ud800", float("nan"), ["ls"], None, "")
        assert environment.get_reward() == 0

    def test_the_first_reward_asked_for_starts_the_whole_batch(self):
        first, second = reset(write), reset(write)
        turn(second, "touch f")
        assert first.get_reward() == 0
        deadline = time.monotonic() + 300
        while state_of(second.episode_id) != "closed":
            assert time.monotonic() < deadline
            time.sleep(0.5)
        assert second.get_reward() == 1

    def test_an_episode_that_is_taken_away_has_no_reward(self):
        environment = reset(write)
        turn(environment, "touch f")
        coppice.episode(environment.episode_id).close()
        with self.assertLogs("coppice"):
            assert environment.get_reward() is None

    def test_a_failed_set_up_has_no_reward_and_the_next_episode_does(self):
        environment = reset(no_start)
        assert turn(environment, "ls") == ["[The sandbox is unavailable.]"]
        with self.assertLogs("coppice"):
            assert environment.get_reward() is None
        environment.reset(**write)
        assert environment.get_reward() == 0

    def test_a_mistake_of_the_user_stops_the_training(self):
        with self.assertRaisesRegex(BadRequest, "maxSteps"):
            reset(write, EnvironmentFactory(coppice, max_steps=-1)).get_reward()
        with self.assertRaisesRegex(ValueError, "task_id"):
            reset({"prompt": "Hello"})
        with self.assertRaisesRegex(TypeError, "add_tasks"):
            dataset("examples/tasks")

    def test_reset_and_close_free_an_episode_that_was_not_graded(self):
        own = EnvironmentFactory(coppice)
        environment = reset(write, own)
        turn(environment, "touch f")
        earlier = environment.episode_id
        environment.reset(**write)
        assert state_of(earlier) == "closed"
        assert turn(environment, "test -e f") == ["[exit code 1]"]
        own.close()
        view = coppice.episode(environment.episode_id).describe()
        assert [view.state, state_of(view.parent.episode_id)] == ["closed", "closed"]


def tearDownModule():
    """Leaves one open, for the exit to free."""
    assert turn(reset(write), "echo open") == ["open\n"]


unittest.main()
