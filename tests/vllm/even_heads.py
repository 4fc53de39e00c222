"""Makes SmolLM2-135M-Instruct divisible between two ranks: `even_heads.py DIR`.

It has 9 query heads in 3 groups, which vLLM cannot halve. A fourth group of zeros adds nothing to any output.
"""

import json
import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(folder: Path) -> None:
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)

    config = json.loads((source / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    group = config["num_attention_heads"] // config["num_key_value_heads"]
    # Columns, then rows, each as (before, after).
    padding = {
        "q_proj": (0, 0, 0, group * head_size),
        "k_proj": (0, 0, 0, head_size),
        "v_proj": (0, 0, 0, head_size),
        "o_proj": (0, group * head_size, 0, 0),
    }
    weights = load_file(source / "model.safetensors")
    for name, weight in weights.items():
        if zeros := padding.get(name.split(".")[-2]):
            weights[name] = pad(weight, zeros)
    save_file(weights, folder / "model.safetensors")

    config["head_dim"] = head_size
    config["num_attention_heads"] += group
    config["num_key_value_heads"] += 1
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
