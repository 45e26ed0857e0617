"""A DynamicDispatch graph for a diffusers SDXL UNet, named and typed as AMD's converter does it.

It has no weights: Kernweave finds those in the UNet's checkpoint, by the names of ops and tensors.
"""

from __future__ import annotations

import math
from typing import Any

BF16, BFP16 = "bfloat16", "bfp16ebs8"
IMAGE, TIME, TEXT, RESULT = "image", "time", "text", "/act/Mul_output_0.silu"
_BITS = {BF16: 16, BFP16: 9, "float": 32}
_BUFFERS = ("in", "out", "scratch", "const", "super_instr")


class Writer:
    """Lists ops, and lays their tensors one after another."""

    def __init__(self) -> None:
        self.ops: list[dict[str, Any]] = []
        self.tensors: dict[str, dict[str, Any]] = {}
        self.buffers: dict[str, dict[str, Any]] = {
            label: {"buffer_size": 0, "xrt_arg_id": number, "packed_tensors": []}
            for number, label in enumerate(_BUFFERS)
        }

    def tensor(self, name: str, shape: list[int], dtype: str = BF16, label: str = "const") -> str:
        buffer, size = self.buffers[label], -(-math.prod(shape) * _BITS[dtype] // 8)
        self.tensors[name] = {
            "packed_buffer_label": label,
            "xrt_arg_id": buffer["xrt_arg_id"],
            "dtype": dtype,
            "shape": shape,
            "size_in_bytes": size,
            "offset": buffer["buffer_size"],
        }
        buffer["packed_tensors"].append(name)
        buffer["buffer_size"] += size + -size % 4
        return name

    def shape(self, name: str) -> list[int]:
        return list(self.tensors[name]["shape"])

    def op(
        self,
        kind: str,
        inputs: list[str],
        shape: list[int] | None = None,
        dtype: str = BF16,
        constants: tuple[str, ...] = (),
        name: str = "",
        result: str = "",
        label: str = "scratch",
        **attrs: float,
    ) -> str:
        name = name or f"{kind}_{len(self.ops)}"
        out = self.tensor(result or f"{name}.out", shape or self.shape(inputs[-1]), dtype, label)
        self.ops.append(
            {
                "name": name,
                "type": kind if kind == "BF16_to_BFP16" else f"{kind}_noqdq",
                "in_args": inputs,
                "const_args": list(constants),
                "out_args": [out],
                "attrs": {
                    k: {"type": type(v).__name__, "value": [str(v)]} for k, v in attrs.items()
                },
            }
        )
        return out

    def graph(self) -> dict[str, Any]:
        versions = {"dd_meta_major_version": 1, "dd_meta_minor_version": 0}
        parts = {"op_list": self.ops, "fused_tensors": self.buffers, "tensor_map": self.tensors}
        return {**versions, **parts, "aux_info": {}}


class _UNet(Writer):
    """Methods take a module, and find its path in `paths`."""

    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.paths = {module: path for path, module in unet.named_modules()}
        self.casts: dict[str, str] = {}

    def scope(self, module: Any) -> str:
        parts = self.paths[module].split(".")
        return "".join(f".{x}" if x.isdecimal() else f"/{x}" for x in parts)

    def cast(self, x: str, multiple: int = 1) -> str:
        if self.tensors[x]["dtype"] != BFP16 and x not in self.casts:
            *batch, rows, channels = self.shape(x)
            padded = [*batch, rows + -rows % multiple, channels]
            self.casts[x] = self.op("BF16_to_BFP16", [x], padded, BFP16)
        return self.casts.get(x, x)

    def layer(
        self,
        kind: str,
        module: Any,
        x: str,
        weight: list[int],
        shape: list[int],
        dtype: str = BF16,
        half: str = "",
    ) -> str:
        x, name = self.cast(x), f"onnx::{kind}_{len(self.ops)}{half}"
        bias = f"{name}.empty_bias" if module.bias is None else f"{self.paths[module]}.bias{half}"
        channels = weight[0] if len(weight) == 4 else weight[1]
        constants = self.tensor(name, weight, BFP16), self.tensor(bias, [channels], "float")
        return self.op(kind, [x], shape, dtype, constants, f"{self.scope(module)}/{kind}{half}")

    def dense(
        self, module: Any, x: str, dtype: str = BF16, shape: list[int] | None = None, half: str = ""
    ) -> str:
        columns = module.out_features // (2 if half else 1)
        shape = shape or [*self.shape(x)[:-1], columns]
        return self.layer("MatMul", module, x, [module.in_features, columns], shape, dtype, half)

    def conv(self, module: Any, x: str) -> str:
        (filters, channels, side, _), (_, high, wide, _) = module.weight.shape, self.shape(x)
        shape = [1, -(-high // module.stride[0]), -(-wide // module.stride[0]), filters]
        kind = "IConv" if side > 1 else "Conv1x1"
        return self.layer(kind, module, x, [filters, side, side, channels], shape)

    def group_norm(self, module: Any, x: str, scope: str, shape: list[int] | None = None) -> str:
        name = f"GroupNorm_{len(self.ops)}"
        gamma, beta = (self.tensor(f"{name}_{x}", [module.num_channels]) for x in ("gamma", "beta"))
        attrs = {"epsilon": module.eps, "groups": module.num_groups, "activation": int(not shape)}
        result = f"{scope}/Mul_output_0"
        return self.op("GroupNorm", [x], shape, BF16, (gamma, beta), name, result, **attrs)

    def layer_norm(self, module: Any, x: str) -> str:
        names = (f"{self.paths[module]}.{role}" for role in ("weight", "bias"))
        constants = tuple(self.tensor(name, self.shape(x)[-1:]) for name in names)
        return self.op("LayerNorm", [x], None, BFP16, constants)

    def resnet(self, module: Any, x: str) -> str:
        def activated(norm: Any, y: str, scope: str) -> str:
            return self.op(
                "SILU", [self.group_norm(norm, y, self.scope(module) + scope)], None, BFP16
            )

        y = self.conv(module.conv1, activated(module.norm1, x, "/act"))
        time = self.dense(
            module.time_emb_proj, self.cast(TIME, 64), BF16, [1, 1, 1, self.shape(y)[3]]
        )
        y = self.conv(
            module.conv2, activated(module.norm2, self.op("BroadcastAdd", [time, y]), "/act_1")
        )
        return self.op(
            "ElwAdd", [self.conv(module.conv_shortcut, x) if module.conv_shortcut else x, y]
        )

    def attention(self, module: Any, x: str, context: str) -> str:
        (_, rows, depth), width = self.shape(context), module.to_v.out_features
        v = self.layer(
            "MatMul_Transpose", module.to_v, context, [depth, width], [1, width, rows], BFP16
        )
        k, q = self.dense(module.to_k, context, BFP16), self.dense(module.to_q, x, BFP16)
        sizes = {} if width == 64 * module.heads else {"head_size": width // module.heads}
        return self.dense(
            module.to_out[0], self.op("MHA", [q, k, v], self.shape(q), BFP16, **sizes)
        )

    def transformer(self, module: Any, image: str) -> str:
        _, high, wide, width = self.shape(image)
        x = self.group_norm(module.norm, image, self.scope(module.norm), [1, high * wide, width])
        x = self.dense(module.proj_in, x)
        for block in module.transformer_blocks:
            y = self.layer_norm(block.norm1, x)
            x = self.op("ElwAdd", [self.attention(block.attn1, y, y), x])
            y = self.layer_norm(block.norm2, x)
            x = self.op("ElwAdd", [self.attention(block.attn2, y, self.cast(TEXT, 64)), x])
            y = self.layer_norm(block.norm3, x)
            value, gate = (self.dense(block.ff.net[0].proj, y, half=f".split_{n}") for n in (1, 2))
            y = self.op("ElwMul", [value, self.op("GELU", [gate])], None, BFP16)
            dtype = BFP16 if block is module.transformer_blocks[-1] else BF16
            x = self.op("ElwAdd", [self.dense(block.ff.net[2], y), x], None, dtype)
        return self.op("ElwAdd", [self.dense(module.proj_out, x, BF16, self.shape(image)), image])

    def stage(self, block: Any, number: int, x: str) -> str:
        x, transformers = self.resnet(block.resnets[number], x), getattr(block, "attentions", [])
        return self.transformer(transformers[number], x) if number < len(transformers) else x


def graph_of(unet: Any, high: int, wide: int, tokens: int = 77) -> dict[str, Any]:
    """For a latent of this size. It lies between `conv_in` with the embeddings, and `conv_out`."""
    g = _UNet(unet)
    skips = [x := g.tensor(IMAGE, [1, high, wide, unet.conv_in.out_channels], BF16, "in")]
    g.tensor(TIME, [1, 1, unet.time_embedding.linear_2.out_features], BF16, "in")
    g.tensor(TEXT, [1, tokens, unet.config.cross_attention_dim], BF16, "in")
    for block in unet.down_blocks:
        for number in range(len(block.resnets)):
            skips.append(x := g.stage(block, number, x))
        for sampler in block.downsamplers or ():
            skips.append(x := g.conv(sampler.conv, x))
    x = g.stage(unet.mid_block, 1, g.stage(unet.mid_block, 0, x))
    for block in unet.up_blocks:
        for number in range(len(block.resnets)):
            *pixels, channels = g.shape(x)
            joined = [*pixels, channels + g.shape(skips[-1])[3]]
            x = g.stage(block, number, g.op("Concat", [x, skips.pop()], joined))
        for sampler in block.upsamplers or ():
            x = g.conv(sampler.conv, g.op("NNI", [x], [*g.shape(skips[-1])[:3], g.shape(x)[3]]))
    g.op("SILU", [g.group_norm(unet.conv_norm_out, x, "/act")], result=RESULT, label="out")
    return g.graph()
