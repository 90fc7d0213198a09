"""A tokenizer with Qwen's special tokens, and turns in its format that it would not have tokenized so."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config

CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_model(folder):
    """Everything of a model but its weights. Gives its tokenizer."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ba"]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("b", "a")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    Qwen3Config(architectures=["Qwen3ForCausalLM"]).save_pretrained(folder)
    return tokenizer


def sample(tokenizer, *commands):
    """The ids of a turn that calls `bash` with each command. `b` and `a` stay apart, which tokenizing would undo."""
    calls = [json.dumps({"name": "bash", "arguments": {"command": command}}) for command in commands]
    text = "".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls) or "Done, back to you. ✓"
    merged, apart = tokenizer.convert_tokens_to_ids("ba"), tokenizer.convert_tokens_to_ids(["b", "a"])
    ids = tokenizer.encode(text + "<|im_end|>", add_special_tokens=False)
    assert merged in ids
    return [part for each in ids for part in (apart if each == merged else [each])]


def logprobs_of(ids):
    """Exact in 32 bits, and never 0."""
    return [-(1 + each) / 1024 for each in ids]
