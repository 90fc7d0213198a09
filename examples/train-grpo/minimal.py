# python minimal.py MODEL TASKS [GRPOConfig's flags]
import sys

from trl import GRPOConfig, GRPOTrainer, TrlParser

from coppice import Coppice
from coppice.trl import EnvironmentFactory, dataset

model, tasks, *flags = sys.argv[1:]
coppice = Coppice()  # reads E2B_API_URL and E2B_API_KEY
trainer = GRPOTrainer(
    model=model,
    train_dataset=dataset(coppice.add_tasks(tasks)),
    environment_factory=EnvironmentFactory(coppice),  # a forked sandbox, a bash tool and the verifier's reward
    args=TrlParser(GRPOConfig).parse_args_and_config(flags)[0],
)
trainer.train()
trainer.save_model()
