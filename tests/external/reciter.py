"""A checkpoint that says one given text in each turn of an agent's loop, with calls in Qwen3.5's format.

Each line of a turn is a token, and the weights map each token to the next. The template ends the prompt with a token that
says how many results of tools the chat has had, and that leads to the turn's first line.
"""

import json
import struct
from pathlib import Path

import numpy as np

WIDTH = 128
VOCABULARY = 512
END = "<|im_end|>"
TEMPLATE = """{# enable_thinking tools <tool_call> <function= <parameter= #}
{%- for message in messages if message.role != 'system' %}{{ message.content[:200] }}
{%- for call in message.tool_calls or [] %}{% for key, value in call.function.arguments | items %}{{ key }}{% endfor %}{% endfor %}
{%- endfor %}<turn{{ messages | selectattr('role', 'equalto', 'tool') | list | length }}>"""


def call(name: str, **values: object) -> str:
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def byte_level(data: bytes) -> str:
    """As GPT-2's tokenizer spells bytes."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return "".join(chr(byte if byte in printable else 256 + others.index(byte)) for byte in data)


def cut(text: str, taken: list[str]) -> list[str]:
    """Into pieces of which none is in `taken` or comes twice, since each token has just one successor."""
    pieces: list[str] = []
    for line in text.splitlines(keepends=True):
        pieces.append(line)
        while len(pieces) > 1 and any(
            len(piece) < 2 or piece in taken + pieces[:at] for at, piece in enumerate(pieces)
        ):
            pieces[-2:] = ["".join(pieces[-2:])]
    return pieces


def write_checkpoint(folder: Path, turns: dict[int, str]) -> Path:
    """`turns` has what the model says after each number of results."""
    pieces: list[str] = []
    chains = []
    for results, text in turns.items():
        own = cut(text, pieces)
        pieces += own
        chains.append([f"<turn{results}>", *own, END])
    specials = [END, *(chain[0] for chain in chains)]
    ids = {text: 256 + index for index, text in enumerate(pieces + specials)}
    vocabulary = {byte_level(bytes([byte])): byte for byte in range(256)}
    vocabulary |= {byte_level(piece.encode()): ids[piece] for piece in pieces}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    files = {
        "tokenizer.json": {
            "added_tokens": [{"id": ids[text], "content": text, **flags} for text in specials],
            "pre_tokenizer": level,
            "decoder": level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        },
        "tokenizer_config.json": {"eos_token": END, "chat_template": TEMPLATE},
        "config.json": {
            "model_type": "llama",
            "vocab_size": VOCABULARY,
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-6,
            "hidden_act": "silu",
            "eos_token_id": ids[END],
        },
    }
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    write_weights(folder / "model.safetensors", [[ids[text] for text in chain] for chain in chains])
    return folder


def write_weights(path: Path, chains: list[list[int]]) -> None:
    """The layer is all zeros, so the logits depend on the last token alone."""
    embedding, head = np.zeros((2, VOCABULARY, WIDTH), np.float32)
    pairs = [(chain[at], chain[at + 1]) for chain in chains for at in range(len(chain) - 1)]
    for state, (token, successor) in enumerate(pairs):
        embedding[token, state] = 1
        head[successor, state] = 8
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{name}.weight"] = np.ones(WIDTH, np.float32)
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"):
        tensors[f"model.layers.0.{name}_proj.weight"] = np.zeros((WIDTH, WIDTH), np.float32)
    header = {}
    offset = 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(tensor.tobytes() for tensor in tensors.values()))
