"""A model with random weights, and a warm-up that teaches it to call bash, but not which command is right."""

from itertools import product
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from trl.chat_template_utils import qwen3_template

COMMANDS = ["rm notes", "cp notes backup", "chmod +x notes", "truncate -s 0 notes"]
WARM_UP_STEPS = 80
IGNORED_LABEL = -100

END_OF_TURN = "<|im_end|>"
CALL_START = '<tool_call>{"name": "bash", "arguments": {"command": "'
CALL_END = '"}}</tool_call>'
TURN_STARTS = [f"<|im_start|>{role}\n" for role in ("user", "assistant", "tool")]


def make_tokenizer(instructions: list[str]) -> PreTrainedTokenizerFast:
    """Each word, and each fixed part of the format, is one token, since a tiny model learns short texts sooner."""
    words = ByteLevelBPETokenizer()
    words.train_from_iterator([*instructions, *COMMANDS], min_frequency=1, show_progress=False)
    words.add_tokens([*TURN_STARTS, CALL_START, CALL_END])
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(words.to_str()),
        eos_token=END_OF_TURN,
        pad_token="<|pad|>",
        chat_template=Path(__file__).with_name("chat_template.jinja").read_text(),
        response_template=qwen3_template,
    )


def make_model(tokenizer: PreTrainedTokenizerFast) -> Qwen3ForCausalLM:
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=32,
        # With the usual small weights, the warm-up teaches it to ignore the instruction, which is slow to unlearn.
        initializer_range=0.5,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return Qwen3ForCausalLM(config)


def warm_up(model: Qwen3ForCausalLM, tokenizer: PreTrainedTokenizerFast, instructions: list[str]) -> None:
    """Shows every command after every instruction equally often, so the model can only guess."""
    user, assistant, tool = TURN_STARTS
    pairs = list(product(instructions, COMMANDS))
    prompts = [f"{user}{instruction}{END_OF_TURN}{assistant}" for instruction, _ in pairs]
    ending = f"{END_OF_TURN}{tool}{END_OF_TURN}{assistant}{END_OF_TURN}"
    calls = [f"{CALL_START}{command}{CALL_END}{ending}" for _, command in pairs]
    batch = tokenizer(prompts, calls, padding=True, return_token_type_ids=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.token_type_ids == 0, IGNORED_LABEL)

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, WARM_UP_STEPS)
    for _ in range(WARM_UP_STEPS):
        model(batch.input_ids, labels=labels).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
