"""The networks at their real sizes, with seeded weights, so that nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks.arguments import BY_NAME
from benchmarks.models import SIGLIP_LAYER, Feeds, one_output, tokens

_SDPA = {"attn_implementation": "sdpa"}
_IMAGENET = {"num_labels": 1000}


@dataclass(frozen=True)
class Network:
    architecture: str  # a class of transformers, whose default sizes are the base model's
    config: Mapping[str, Any]
    feeds: Callable[[], Feeds]
    options: Mapping[str, Any] = field(default_factory=dict)
    channels_last: bool = False  # for PyTorch

    def build(self) -> Any:
        """A float32 module on the CPU."""
        import torch
        import transformers

        torch.manual_seed(0)
        kind = getattr(transformers, self.architecture)
        network = kind(kind.config_class(**self.config), **self.options)
        with torch.no_grad():
            for name, layer in network.named_modules():
                _draw_weights(name, layer)
        names = list(self.feeds())
        if "input_ids" in names:
            network.encoder.register_forward_pre_hook(_without_mask, with_kwargs=True)
        return one_output(network, names)


def _without_mask(encoder: Any, inputs: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """When traced, some releases of transformers make a mask although nothing is hidden."""
    return inputs, {**options, "attention_mask": None}


def _draw_weights(name: str, layer: Any) -> None:
    """By default ResNet's activations grow with depth, and every bias is a foldable zero."""
    from torch import nn

    if isinstance(layer, nn.Linear):
        # Sharp attention and small residual branches keep a deep stack's tokens distinct.
        gain = 1.5 if name.endswith(("query", "key", "q_proj", "k_proj")) else 0.5
        layer.weight.normal_(0, gain * layer.in_features**-0.5)
    elif isinstance(layer, nn.Conv2d):
        layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
    elif isinstance(layer, nn.LayerNorm | nn.BatchNorm2d):
        layer.weight.normal_(1, 0.1)
    else:
        return
    if layer.bias is not None:
        layer.bias.normal_(0, 0.02)


NETWORKS = {
    # One sentence has no padding, and without a mask PyTorch may use FlashAttention.
    "bert": Network(
        "BertModel", _SDPA, lambda: tokens(128, mask=False), {"add_pooling_layer": False}
    ),
    "vit": Network("ViTForImageClassification", _SDPA | _IMAGENET, BY_NAME["vit"].feeds),
    "resnet50": Network(
        "ResNetForImageClassification", _IMAGENET, BY_NAME["resnet50"].feeds, channels_last=True
    ),
    "siglip": Network("SiglipVisionModel", _SDPA | SIGLIP_LAYER, BY_NAME["siglip"].feeds),
}
