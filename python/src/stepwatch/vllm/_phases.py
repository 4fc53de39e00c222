"""Naming the phases of a model's layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._rank import Rank
from ._hooks import Instrument

MIXERS = {
    "self_attn": "full_attn",
    "self_attention": "full_attn",
    "attention": "full_attn",
    "attn": "full_attn",
    "linear_attn": "linear_attn",
}
MLPS = ("mlp", "feed_forward", "block_sparse_moe", "ffn")


class Layer(NamedTuple):
    module: Any
    mixer: Any
    phase: str


def attach(worker: Any, rank: Rank, on_cpu: bool, instrument: Instrument) -> None:
    config = worker.vllm_config
    decoder, layers = _find_layers(worker.get_model(), config.model_config.hf_text_config.num_hidden_layers)
    if on_cpu and not config.compilation_config.mode:
        _mark_modules(decoder, layers, rank, instrument)
        return
    # No Python runs in a compiled model, but an all-reduce ends the embedding, each mixer and each MLP.
    # The first segment also holds the building of the inputs, so it has no phase.
    rank.set_layout(["forward", *(phase for layer in layers for phase in (layer.phase, "mlp")), "lm_head"])


def _find_layers(model: Any, count: int) -> tuple[Any, list[Layer]]:
    """The module that holds the decoder's layers, and the layers."""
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


def _mark_modules(decoder: Any, layers: list[Layer], rank: Rank, instrument: Instrument) -> None:
    def mark(phase: str) -> Callable[..., None]:
        return lambda *_, **__: rank.enter(phase)

    instrument.watch(decoder, "forward", before=mark("embed"))
    for layer in layers:
        # From the layer's start, and from the mixer's end, so that each phase has its input norm.
        final_norm = mark("lm_head") if layer is layers[-1] else None
        instrument.watch(layer.module, "forward", before=mark(layer.phase), after=final_norm)
        instrument.watch(layer.mixer, "forward", after=mark("mlp"))
