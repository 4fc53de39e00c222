"""Finding a PyTorch model's layers, and choosing those to time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

MIXERS = {
    "self_attn": "full_attn",
    "self_attention": "full_attn",
    "attention": "full_attn",
    "attn": "full_attn",
    "linear_attn": "linear_attn",
}
MLPS = ("mlp", "feed_forward", "block_sparse_moe", "ffn")
SAMPLED_LAYERS_OF_EACH_KIND = 3


class Layer(NamedTuple):
    module: Any
    mixer: Any
    phase: str


def find_layers(model: Any, count: int) -> tuple[Any, list[Layer]]:
    """The module that holds the decoder's `count` layers, and the layers."""
    found = []
    for module in model.modules():
        for child in module.children():
            layers = [_as_layer(grandchild) for grandchild in child.children()]
            if len(layers) == count and all(layers):
                found.append((module, [layer for layer in layers if layer]))
    if len(found) != 1:
        raise LookupError(f"the model has {len(found)} lists of {count} layers, each with a mixer and an MLP")
    return found[0]


def _as_layer(module: Any) -> Layer | None:
    children = dict(module.named_children())
    mixers = [name for name in MIXERS if name in children]
    if len(mixers) != 1 or not any(name in children for name in MLPS):
        return None
    return Layer(module, children[mixers[0]], MIXERS[mixers[0]])


def sample_layers(layers: Sequence[Layer]) -> set[int]:
    """The numbers of the middle layers of each kind. A mixture's first layers are often dense, and so not typical."""
    sampled: set[int] = set()
    for phase in {layer.phase for layer in layers}:
        numbers = [number for number, layer in enumerate(layers) if layer.phase == phase]
        first = max(len(numbers) - SAMPLED_LAYERS_OF_EACH_KIND, 0) // 2
        sampled.update(numbers[first : first + SAMPLED_LAYERS_OF_EACH_KIND])
    return sampled
