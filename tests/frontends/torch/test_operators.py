"""ATen operators against eager PyTorch. Each family is one program, to keep tracing short."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.frontends.torch.tensors import as_array
from kernweave.ir.interpreter import interpret

_random = torch.Generator().manual_seed(0)


def noise(*shape):
    return torch.randn(shape, generator=_random)


X, IMAGE, W = noise(3, 4, 6), noise(2, 4, 7, 10), noise(6, 2, 3, 3)
WHOLE = torch.randint(-9, 9, (3, 4, 6), generator=_random)
ODD = torch.tensor([0.0, -0.0, 1.0, -2.5, math.inf, -math.inf, math.nan])
PICKS = torch.tensor([2, 0, 2])


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def arithmetic(x, n, odd):
    yield from (x + n, n - 2, torch.add(x, n, alpha=0.5), 2 - x, n / 4, n * 1.5, x * (n > 0))
    yield from (
        n // 4,
        n // -4,
        n % -4,
        n.fmod(4),
        x % 0.7,
        x // 0.3,
        x.div(0.3, rounding_mode="trunc"),
    )
    yield from (x**2, x.abs() ** -0.5, 2**x, n**2, x.clamp(min=0), n.clamp(-1.5, 2), x.maximum(n))
    yield from (n > 0.5, n != x, (n > 0) < (x > 0), (n > 0) + (x > 0), ~n & 5, x.logical_and(n))
    yield from (
        odd.sign(),
        odd.isinf(),
        odd.isnan(),
        n.isinf(),
        odd.round(),
        odd.trunc(),
        n.floor(),
    )
    yield from (odd.atan2(odd[:, None]), odd.nan_to_num(), odd.relu(), odd.bool(), x.int(), n.exp())
    yield from (x.expm1(), x.abs().log2(), x.tan(), x.rsqrt(), x.masked_fill(n > 0, -math.inf))
    yield from (
        f(x) for f in (F.gelu, F.silu, F.elu, F.selu, F.mish, F.softplus, F.hardswish, F.glu)
    )
    yield from (
        F.leaky_relu(x, 0.2),
        F.relu6(9 * x),
        F.gelu(x, approximate="tanh"),
        F.logsigmoid(x),
        F.prelu(x, x[0, :, 0]),
        F.celu(x, 0.3),
        F.softplus(50 * x, -2, 3),
        *(f(odd) for f in (F.celu, F.softplus, lambda t: F.prelu(t, odd[3:4]))),
    )
    yield from (x.bfloat16().float(), x.half() > 0.1, x.double() * 0.1, x.view(torch.int32))


def reductions(x, n, odd):
    yield from (x.sum(), x.sum((0, -1), True), (n > 0).sum(1), x.mean(1), x.prod(2), x.amax((0, 1)))
    yield from (*x.max(1), *n.min(-1, True), x.max(), x.argmax(), odd.argmin(), x.sum().sum(0))
    yield from (n.any(1), (n > -9).all(), x.var(1), x.std((0, 2), correction=0), *torch.var_mean(x))
    yield from (x.norm(dim=1), x.norm(1), F.normalize(x), x.softmax(0), x.log_softmax(-1))
    yield from (
        x.logsumexp(1),
        x.cumsum(1),
        (n > 0).cumsum(-1),
        *x.topk(2, 1),
        *x.sort(descending=True),
    )
    yield n.argsort(stable=True)


def movement(x, n, odd):
    yield from (
        x[1, -3:, ::2],
        x[:, 9:],
        x[..., -1],
        x.flip(0, 2),
        x.roll(2, 1),
        x.permute(2, 0, -2),
    )
    yield from (
        *x.split(4, 2),
        *x.chunk(2),
        *x.unbind(1),
        torch.cat([x, n], 1),
        torch.stack([x, x], -1),
    )
    yield from (x.repeat(2, 1, 2, 1), x[:, :1].expand(2, -1, 5, -1), x.repeat_interleave(2, 1))
    yield from (
        F.pad(x, (1, -2, 0, 3), value=2),
        F.pad(x, (2, 1), "reflect"),
        F.pad(x, (2, -1), "reflect"),
        F.pad(x, (2, 1), "circular"),
    )
    yield from (
        F.pad(x, (1, 3), "replicate"),
        x.tril(),
        x.triu(1),
        x.diagonal(1, 0, 2),
        x.unfold(2, 3, 2),
    )
    yield from (
        torch.arange(2, 9, 3),
        torch.arange(0, 1, 0.3),
        torch.linspace(0, 1, 5),
        torch.eye(3),
    )
    yield from (
        torch.full_like(n, 3),
        x.new_ones(2),
        x.as_strided((2, 3), (5, 2), 1),
        x + torch.tensor(2),
    )
    yield from (
        written(x, np.s_[:, 1:3], 1),
        written(x, np.s_[..., 1::2], x[..., :3]),
        written(x, 1, x[0]),
    )


def indexing(x, n, odd):
    places = n.abs() % 4
    yield from (x[PICKS], x[:, PICKS - 3], x[PICKS, :, PICKS[:, None]], x[:, PICKS, PICKS])
    yield from (x.gather(1, places[:2]), x.index_select(2, PICKS), F.embedding(places, x[0]))
    yield from (written(x, n > 0, 0.5), written(x, np.s_[PICKS[:2], :, PICKS[1:]], x[0, :, 0]))
    yield from (
        x.index_add(0, PICKS, x),
        x.scatter(1, places, 2.0),
        x.scatter_add(1, places[:2], x),
    )
    yield from (x.scatter_reduce(1, places, -x, "amax", include_self=False), F.one_hot(places, 4))


def products(x, n, odd):
    attend, mask = F.scaled_dot_product_attention, written(n[0, :, :4] > 0, 1, False)
    yield from (
        F.linear(x, x[0], x[0, :, 0]),
        x @ x.mT,
        x @ x[0, 0],
        torch.einsum("abc,dbc->ad", x, x),
    )
    yield from (torch.addmm(odd[:4], x[0], x[1].T, beta=0), torch.baddbmm(odd[2], x, x.mT, alpha=2))
    yield from (attend(x, x, x, mask), attend(x[0], x[1, :3], x[2, :3], is_causal=True, scale=0.3))
    yield attend(IMAGE, IMAGE[:, :2], IMAGE[:, 2:], x[0, 0, 0] * odd[None].isnan(), enable_gqa=True)
    yield attend(x[:, None, None], IMAGE[:, :, :4, :6], IMAGE[:, :, :4], x[:, None, None, :, :4])
    yield from (F.layer_norm(x, (4, 6), x[0], x[1]), F.rms_norm(x, (6,)), F.instance_norm(x))
    yield from (
        F.group_norm(x, 2, x[0, :, 0]),
        F.batch_norm(x, x[0, :, 0], x[1, :, 0].abs(), x[2, :, 0]),
    )


def images(x, n, odd):
    image = IMAGE + x[0, 0, 0]
    yield from (
        F.conv2d(image, W, x[0, 0], 2, (1, 2), 1, 2),
        F.conv2d(image[0, :2], W, padding="same"),
    )
    yield from (
        F.conv1d(x, W[:4, :1, 0], groups=4),
        F.conv_transpose2d(image, W[:4], None, 2, 1, 1, 2),
    )
    yield from (
        *F.max_pool2d(image, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool1d(x, 2),
    )
    yield from (F.avg_pool2d(image, 3, 2, 1, True), F.avg_pool2d(image[0], 2, 1, 1, False, False))
    yield from (F.adaptive_avg_pool2d(image, size) for size in (1, (3, 5), (9, 4)))
    yield from (F.pixel_shuffle(image, 2), F.unfold(image, 2), F.interpolate(x, 9, mode="linear"))
    yield F.grid_sample(image, image[..., :2], align_corners=False)
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        yield from (F.interpolate(image, None, scale, mode) for scale in (2, (1.7, 0.6)))
        yield F.interpolate(image, (23, 4), mode=mode, align_corners=mode[0] == "b" or None)
    yield from (
        F.interpolate(image, (3, 13), mode=m, antialias=True) for m in ("bilinear", "bicubic")
    )


@pytest.mark.parametrize("family", [arithmetic, reductions, movement, indexing, products, images])
def test_operators_match_eager(family):
    class All(torch.nn.Module):
        def forward(self, x, n, odd):
            return tuple(family(x, n, odd))

    given = {"x": X, "n": WHOLE, "odd": ODD}
    exported = torch.export.export(All(), tuple(given.values()))
    graph = open_model_file(locate(exported)).convert(None).graph
    found = interpret(graph, {name: as_array(x) for name, x in given.items()})
    for (name, got), want in zip(found.items(), All()(**given), strict=True):
        where = f"{name} from {graph.outputs[name].where}"
        np.testing.assert_allclose(got, as_array(want), 1e-5, 2e-5, err_msg=where, strict=True)
