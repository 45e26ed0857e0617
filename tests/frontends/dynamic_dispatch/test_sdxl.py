"""Small SDXL UNets and a tiny pipeline, against diffusers."""

import collections
import copy
import json
import warnings

import diffusers
import numpy as np
import pytest
import torch

import kernweave
from benchmarks.sdxl_peer import CONFIG, seeded_step, seeded_unet, stepper
from examples.sdxl_graph import graph_of
from examples.sdxl_pipeline import graph_inputs, use_kernweave
from kernweave.frontends.dynamic_dispatch.constants import constants_in
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.support.difference import relative_error
from tests.helpers.checks import only
from tests.helpers.dispatch_files import SAMPLE, needs_sample

SMALL = CONFIG | {
    "block_out_channels": (32, 128),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "transformer_layers_per_block": (1, 1),
    "attention_head_dim": (1, 2),
    "cross_attention_dim": 48,
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 80,
    "sample_size": 8,
}


@pytest.fixture(scope="module")
def unet():
    return seeded_unet(SMALL)


@pytest.mark.parametrize("precision, low, high", [("f32", 0, 1e-5), (None, 2e-3, 5e-2)])
def test_a_small_unet_matches_diffusers(unet, tmp_path, precision, low, high):
    unet.save_pretrained(tmp_path)
    graph, step = json.dumps(graph_of(unet, 8, 8)).encode(), seeded_step(unet, 8)
    model = kernweave.compile(graph, weights=tmp_path, precision=precision)
    feeds = {x.name: y for x, y in zip(model.inputs, graph_inputs(unet, *step), strict=True)}
    assert (
        low < relative_error(only(model.run(feeds)), *stepper(copy.deepcopy(unet), step)()) < high
    )


def test_a_tiny_pipeline_draws_the_same_image(unet):
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    vae = diffusers.AutoencoderKL(block_out_channels=(32, 32), **blocks)
    scheduler = diffusers.EulerDiscreteScheduler()
    pipeline = diffusers.StableDiffusionXLPipeline(vae, *[None] * 4, copy.deepcopy(unet), scheduler)
    text = {"prompt_embeds": torch.randn(1, 77, 48), "pooled_prompt_embeds": torch.randn(1, 32)}
    text |= {f"negative_{name}": torch.randn_like(x) for name, x in text.items()}

    def draw():
        options = {"num_inference_steps": 3, "output_type": "np", "guidance_scale": 4}
        return pipeline(**text, **options, generator=torch.Generator().manual_seed(0)).images

    expected = draw()
    use_kernweave(pipeline, 16, precision="f32")
    assert pipeline.unet.mid_block is None and expected.std() > 0.01
    np.testing.assert_allclose(draw(), expected, atol=1e-4)


def test_a_unets_onnx_export_is_written_as_a_dispatch_graph(unet, cli):
    class Stage(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = copy.deepcopy(unet.up_blocks[0])

        def forward(self, x, near, far, time, text):
            return self.block(x, (far, near), time, text)

    shapes = [(1, 128, 4, 4), (1, 128, 4, 4), (1, 32, 4, 4), (1, 128), (1, 7, 48)]
    stage, inputs = Stage().eval(), [torch.randn(shape) for shape in shapes]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(stage, tuple(inputs), "m.onnx", dynamo=False)
    cli("export m.onnx --format dispatch -o out.json")
    model = kernweave.compile("out.json")
    feeds = {x.name: y.numpy() for x, y in zip(model.inputs, inputs, strict=True)}
    assert relative_error(only(model.run(feeds)), stage(*inputs).numpy()) < 1e-5


@pytest.fixture(scope="module")
def full_size():
    with torch.device("meta"):
        return diffusers.UNet2DConditionModel(**CONFIG)


@needs_sample
def test_the_examples_graph_has_the_samples_ops(full_size):
    def census(graph):
        def records(names):
            return tuple((x["dtype"], *x["shape"]) for x in map(graph["tensor_map"].get, names))

        parts = ("in_args", "const_args", "out_args")
        return collections.Counter(
            (op["type"], *(records(op[x]) for x in parts)) for op in graph["op_list"]
        )

    assert census(graph_of(full_size, 64, 64)) == census(*json.loads(SAMPLE.read_text()).values())


@needs_sample
def test_the_samples_constants_use_the_whole_checkpoint(full_size):
    state = full_size.state_dict()
    model = open_model_file(locate(SAMPLE).completed(state, None, None)).model
    model.check()
    parts = [model.constants.key_of(x) for x in constants_in(model.graph)]
    parts = [part for part in parts if part[0]]
    unused = {key.split(".")[0] for key in set(state) - {key for key, _ in parts}}
    assert unused == {"conv_in", "time_embedding", "add_embedding", "conv_out"}
    assert len(set(parts)) == len(parts) == 1668 + 140
