"""The full-size SDXL UNet in diffusers, with seeded random weights."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from safetensors.torch import load_file

from examples.sdxl_pipeline import graph_inputs

CONFIG = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}


def seeded_unet(config: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(**config).eval().requires_grad_(False)
    for name, parameter in unet.named_parameters():
        if "norm" in name:  # all start alike, and so would hide one taken for another
            parameter.add_(0.1 * torch.randn_like(parameter))
        elif ".to_q." in name or ".to_k." in name:  # or attention would be nearly a plain mean
            parameter.mul_(2)
    return unet


def seeded_step(unet: Any, side: int) -> tuple[Any, ...]:
    """A latent, a timestep, the text, and the added conditions."""
    torch.manual_seed(1)
    config = unet.config
    pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
    sizes = torch.tensor([[8.0 * side, 8 * side, 0, 0, 8 * side, 8 * side]])
    added = {"text_embeds": torch.randn(1, pooled), "time_ids": sizes}
    return torch.randn(1, 4, side, side), 499, torch.randn(1, 77, config.cross_attention_dim), added


def stepper(unet: Any, step: tuple[Any, ...]) -> Callable[[], list[np.ndarray]]:
    """It runs the whole UNet, and returns what enters `conv_out`, where the graph ends."""
    seen: dict[str, Any] = {}
    unet.conv_out.register_forward_pre_hook(lambda _, inputs: seen.update(features=inputs[0]))

    def call() -> list[np.ndarray]:
        with torch.inference_mode():
            unet(*step[:3], added_cond_kwargs=step[3])
        return [seen["features"].permute(0, 2, 3, 1).numpy()]

    return call


def engine(job: dict[str, Any], feeds: dict[str, np.ndarray]) -> tuple[str, Callable[[], Any]]:
    torch.set_num_threads(job["threads"])

    def open_model() -> Callable[[], list[np.ndarray]]:
        with torch.device("meta"):
            unet = diffusers.UNet2DConditionModel(**CONFIG).eval()
        for shard in Path(job["model"]).glob("*.safetensors"):
            # Copied, because a step is slower on weights that are only mapped from the file.
            weights = {name: x.clone() for name, x in load_file(shard).items()}
            unet.load_state_dict(weights, strict=False, assign=True)
        return stepper(unet, seeded_step(unet, 64))

    return diffusers.__version__, open_model


def prepare(folder: Path) -> None:
    """The checkpoint, and last of all the graph's inputs."""
    unet = seeded_unet(CONFIG)
    unet.save_pretrained(folder, max_shard_size="1GB")
    np.savez(folder / "inputs.npz", *graph_inputs(unet, *seeded_step(unet, 64)))


if __name__ == "__main__":
    prepare(Path(sys.argv[1]))
