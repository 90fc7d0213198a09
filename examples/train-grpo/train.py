"""Trains a tiny model with GRPO on the CPU, in real sandboxes, and prints its mean reward before and after."""

import argparse
from pathlib import Path

from tiny_model import make_model, make_tokenizer, warm_up
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer

from coppice import Coppice
from coppice.trl import EnvironmentFactory, dataset

GROUP_SIZE = 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--steps", type=int, default=14, help="of GRPO, each with a group of every task")
parser.add_argument("--eval-rounds", type=int, default=3, help="groups of every task, before and again after")
parser.add_argument("--out", type=Path, default=Path("grpo-output"), help="gets the model, before and after")
options = parser.parse_args()

coppice = Coppice()
tasks = coppice.add_tasks(Path(__file__).with_name("tasks.jsonl"))
instructions = [task.instruction for task in tasks]

set_seed(options.seed)
tokenizer = make_tokenizer(instructions)
model = make_model(tokenizer)
warm_up(model, tokenizer, instructions)

trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    train_dataset=dataset(tasks),
    eval_dataset=dataset(tasks * options.eval_rounds),
    # An episode is one command, which costs less to run again after a loss than to checkpoint.
    environment_factory=EnvironmentFactory(coppice, checkpoint_seconds=0),
    args=GRPOConfig(
        output_dir=str(options.out),
        seed=options.seed,
        max_steps=options.steps,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE * len(tasks),
        per_device_eval_batch_size=GROUP_SIZE * len(tasks),
        max_completion_length=16,
        max_tool_calling_iterations=1,
        learning_rate=4.5e-4,
        lr_scheduler_type="constant",
        adam_beta1=0.5,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
    ),
)

trainer.save_model(str(options.out / "before"))
before = trainer.evaluate()["eval_reward"]
trainer.train()
trainer.save_state()
after = trainer.evaluate()["eval_reward"]
trainer.save_model(str(options.out / "after"))

episodes = options.eval_rounds * len(tasks) * GROUP_SIZE
print(f"Mean reward of {episodes} episodes: {before:.2f} after the warm-up, {after:.2f} after GRPO")
