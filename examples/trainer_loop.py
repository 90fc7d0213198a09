"""A trainer's loop: sample a group, grade it, and update a policy.

Run `pip install ./python` and `eval "$(npx coppice env)"`, then `python3 examples/trainer_loop.py`.
"""

import random
from concurrent.futures import ThreadPoolExecutor

from coppice import Coppice, Episode

TASK = {
    "id": "greet",
    "instruction": "Write hello to the file greeting.",
    "verify": "grep -qx hello greeting",
}
ACTIONS = ["echo hello > greeting", "echo goodbye > greeting"]
GROUP_SIZE = 2


def play(episode: Episode, choice: int) -> float | None:
    with episode:
        episode.step(ACTIONS[choice])
        return episode.grade().reward


def main() -> None:
    random.seed(1)
    weights = [1.0] * len(ACTIONS)
    with Coppice().starts(on_loss="replay") as starts, ThreadPoolExecutor() as pool:
        for update in range(2):
            choices = random.choices(range(len(ACTIONS)), weights, k=GROUP_SIZE)
            rewards = list(pool.map(play, starts.fork(TASK, GROUP_SIZE), choices))
            # A reward of None says nothing about the policy, so it is left out and not taken as 0.
            graded = [(choice, reward) for choice, reward in zip(choices, rewards, strict=True) if reward is not None]
            for choice, reward in graded:
                weights[choice] *= 2 ** (reward - sum(r for _, r in graded) / len(graded))
            print(f"update {update}: rewards {rewards}, weights {[round(w, 2) for w in weights]}")


if __name__ == "__main__":
    main()
