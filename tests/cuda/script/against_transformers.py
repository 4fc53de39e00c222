"""Holds a served model to transformers in f32, on a random checkpoint that transformers saves.

    python3 -m tests.cuda.script.against_transformers BINARY SHAPE_FOLDER

It prints, as JSON, how far our logprobs and those of transformers in bf16 are from f32, and how fast
transformers decodes at batch 1.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .client import Client, free_port

PROMPT_LENS = (1, 17, 130, 700, 1100)
OUTPUT_LEN = 32
TOKENIZER = "tests/fixtures/qwen3_5/tokenizer.json"

Tokens = list[int]


def served(binary: str, folder: str, prompts: list[Tokens]) -> list[Any]:
    port = free_port()
    flags = ["--model", folder, "--device", "cuda", "--port", str(port), "--kv-tokens", "4096", "--max-batch", "8"]
    bodies = [{"prompt": prompt, "max_tokens": OUTPUT_LEN, "seed": 0, "logprobs": 0} for prompt in prompts]
    with subprocess.Popen([binary, "serve", *flags]) as server, ThreadPoolExecutor(len(prompts)) as pool:
        try:
            client = Client(port)
            client.wait_until_ready(server)
            return list(pool.map(client.complete, bodies))
        finally:
            server.terminate()


def load(folder: str, dtype: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to("cuda" if torch.cuda.is_available() else "cpu")


def replayed(model: Any, prompts: list[Tokens], outputs: list[Tokens]) -> Any:
    logprobs = []
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = model(torch.tensor([prompt + output[:-1]], device=model.device), logits_to_keep=len(output)).logits[0]
        logprobs.append(logits.float().log_softmax(-1)[range(len(output)), output].cpu())
    return torch.cat(logprobs)


def decode_rate(model: Any) -> float:
    """Of the second of two runs, in tokens a second."""
    for _ in range(2):
        started = time.monotonic()
        prompt = torch.tensor([[1]], device=model.device)
        model.generate(prompt, do_sample=False, min_new_tokens=OUTPUT_LEN, max_new_tokens=OUTPUT_LEN).cpu()
    return OUTPUT_LEN / (time.monotonic() - started)


def main(binary: str, shape: str) -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    config = AutoConfig.from_pretrained(shape).get_text_config()
    prompts = [torch.randint(config.vocab_size, (length,)).tolist() for length in PROMPT_LENS]
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        shutil.copy(TOKENIZER, folder)
        choices = served(binary, folder, prompts)
        outputs = [choice["token_ids"] for choice in choices]
        exact = replayed(load(folder, torch.float32), prompts, outputs)
        rounded = load(folder, torch.bfloat16)
        ours = torch.tensor([choice["logprobs"]["token_logprobs"] for choice in choices]).flatten()
        results = {
            "our_error": (ours - exact).abs().mean().item(),
            "their_bf16_error": (replayed(rounded, prompts, outputs) - exact).abs().mean().item(),
            "their_decode_tokens_per_second": decode_rate(rounded),
        }
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
