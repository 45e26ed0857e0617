"""A diffusers SDXL pipeline whose UNet is Kernweave's.

python -m examples.sdxl_pipeline stabilityai/sdxl-turbo "a red fox in snow" -o fox.png
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import StableDiffusionXLPipeline
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput

import kernweave
from examples.sdxl_graph import graph_of


def graph_inputs(
    unet: Any, sample: Any, timestep: Any, text: Any, added: dict[str, Any]
) -> list[np.ndarray]:
    """The work before the graph, for a whole batch: the image, the time and the text."""
    time = unet.time_embedding(unet.get_time_embed(sample, timestep))
    time = torch.nn.functional.silu(time + unet.get_aug_embed(time, text, added))
    parts = unet.conv_in(sample).permute(0, 2, 3, 1), time[:, None], text
    return [x.detach().float().numpy() for x in parts]


def hand_over(unet: Any, model: Any) -> None:
    """Have the compiled graph do all but the UNet's first and last layers, and free the rest."""

    def forward(
        sample: Any,
        timestep: Any,
        encoder_hidden_states: Any,
        added_cond_kwargs: dict[str, Any],
        return_dict: bool = True,
        **others: Any,
    ) -> Any:
        if given := [name for name, value in others.items() if value is not None]:
            raise ValueError(f"the graph has no input for {given}")
        inputs = graph_inputs(unet, sample, timestep, encoder_hidden_states, added_cond_kwargs)
        results: list[np.ndarray] = []
        for number in range(len(sample)):  # the graph takes one image; guidance makes two
            feeds = {x.name: y[number, None] for x, y in zip(model.inputs, inputs, strict=True)}
            results += model.run(feeds).values()
        features = torch.from_numpy(np.concatenate(results)).permute(0, 3, 1, 2)
        noise = unet.conv_out(features.to(sample.dtype))
        return UNet2DConditionOutput(sample=noise) if return_dict else (noise,)

    unet.down_blocks = unet.mid_block = unet.up_blocks = None
    unet.forward = forward


def use_kernweave(
    pipeline: Any, side: int, graph: Path | None = None, precision: str | None = None
) -> None:
    """For square images of `side` pixels. Without AMD's `graph`, one like it is made."""
    unet, latent = pipeline.unet, side // pipeline.vae_scale_factor
    source = graph or json.dumps(graph_of(unet, latent, latent)).encode()
    hand_over(unet, kernweave.compile(source, weights=unet.state_dict(), precision=precision))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.sdxl_pipeline")
    add = parser.add_argument
    add("model", help="a diffusers folder, or a name on the hub")
    add("prompt")
    add("-o", "--output", type=Path, default=Path("image.png"))
    add("--graph", type=Path, help="a DynamicDispatch file of the UNet, for this size")
    add("--precision", help="by default the graph's declared types; f32 is the reference")
    add("--size", type=int, default=512, help="the image's side in pixels (default: 512)")
    add("--steps", type=int, default=2, help="(default: 2, which suits SDXL Turbo)")
    add("--guidance", type=float, default=0, help="(default: 0, which suits SDXL Turbo)")
    arguments = parser.parse_args()
    pipeline = StableDiffusionXLPipeline.from_pretrained(arguments.model)
    use_kernweave(pipeline, arguments.size, arguments.graph, arguments.precision)
    (image,) = pipeline(
        arguments.prompt,
        height=arguments.size,
        width=arguments.size,
        num_inference_steps=arguments.steps,
        guidance_scale=arguments.guidance,
    ).images
    image.save(arguments.output)


if __name__ == "__main__":
    main()
