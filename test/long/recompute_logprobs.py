"""Computes the logprobs of exported sequences again, from their ids alone.

Usage: recompute_logprobs.py MODEL_FOLDER SEQUENCES.jsonl...  Prints a line of JSON for each file.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])

for path in sys.argv[2:]:
    errors, sampled, replies = [], [], []
    for line in Path(path).read_text().splitlines():
        sequence = json.loads(line)
        ids = torch.tensor(sequence["tokenIds"])
        with torch.no_grad():
            predicted = model(ids[None]).logits[0, :-1].log_softmax(-1)
        # The logits at one position are for the token at the next.
        computed = predicted.gather(1, ids[1:, None])[:, 0]
        mask = torch.tensor(sequence["lossMask"][1:]).bool()
        errors += (computed - torch.tensor(sequence["logprobs"][1:]))[mask].abs().tolist()
        sampled += ids[1:][mask].tolist()
        replies += [ids[turn["start"] : turn["end"]].tolist() for turn in sequence["turns"]]
    report = {
        "tokens": len(errors),
        "partsOfCharacters": sum("\ufffd" in tokenizer.decode([token]) for token in sampled),
        "maxError": max(errors),
        "meanError": sum(errors) / len(errors),
        "replies": [tokenizer.decode(reply, skip_special_tokens=True) for reply in replies],
    }
    print(json.dumps(report))
