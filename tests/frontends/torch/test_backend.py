"""`torch.compile` with Kernweave as its back end, against eager PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kernweave.frontends.torch.tensors import as_array, as_tensor
from kernweave.support.errors import InputError
from kernweave.torch_backend import FallbackWarning
from tests.helpers.torch_compiling import compiled, fresh_compiler  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::kernweave.torch_backend.FallbackWarning")


def test_a_network_takes_any_sizes_after_one_compile(compiles):
    network = nn.Sequential(
        *(
            nn.Conv2d(3, 8, 3, 2, 1),
            nn.BatchNorm2d(8),
            nn.LeakyReLU(0.3),
            nn.Upsample(scale_factor=2),
        ),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    ).eval()
    fast = compiled(network, dynamic=True)
    for shape in [(2, 3, 9, 12), (4, 3, 20, 7)]:
        x = torch.randn(shape)
        assert_close(fast(x), network(x))
    assert len(compiles) == 1


@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({}, {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}),
        ({"norm_first": True, "activation": "gelu"}, {"src_mask": torch.ones(5, 5).triu(1) > 0}),
    ],
)
def test_pytorchs_own_encoder_layer(settings, masks, compiles):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **settings).eval()
    for parameter in layer.parameters():
        parameter += torch.randn_like(parameter) / 8
    x = torch.randn(2, 5, 16)
    assert_close(compiled(layer)(x, **masks), layer(x, **masks))
    assert len(compiles) == 1


def test_numbers_may_be_arguments_and_results():
    def function(x, count, factor):
        return x[:count] * factor / x.shape[0] ** 0.5, count + x.shape[0]

    fast = compiled(function, dynamic=True)
    for given in [(torch.randn(9), 3, 0.5), (torch.randn(7), 4, 2.5)]:
        assert_close(fast(*given), function(*given))


CHANGES = {
    "in place": lambda layer: layer.weight[3, 5].add_(1),
    "through data": lambda layer: layer.weight.data[3, 5].add_(1),
    "through numpy": lambda layer: layer.weight.detach().numpy()[3].fill(1),
    "new data": lambda layer: setattr(layer.weight, "data", layer.weight * 2),
    "new parameter": lambda layer: setattr(layer, "bias", nn.Parameter(layer.bias + 1)),
    "state dict": lambda layer: layer.load_state_dict(nn.Linear(40, 40).state_dict()),
}


def test_weights_frozen_on_request_follow_pytorchs_own_writes(compiles):
    layer, x = nn.Linear(40, 40), torch.randn(2, 40)
    fast = compiled(layer, dynamic=False, freeze=True)
    fast(x), fast(x[:1])
    for name, change in CHANGES.items():
        change(layer)
        before = len(compiles)
        for rows in [x, x[:1]] * 8:  # two graphs that watch the same tensors
            assert_close(fast(rows), layer(rows), msg=name)
        assert len(compiles) == before + 2


def test_foreign_memory_that_is_frozen_on_request_is_sampled():
    layer, x, array = nn.Linear(40, 40), torch.randn(2, 40), np.ones((40, 40), np.float32)
    layer.weight = nn.Parameter(torch.from_numpy(array))
    fast = compiled(layer, freeze=True)
    fast(x)
    array *= 0.5
    assert_close(fast(x), layer(x))


@pytest.mark.parametrize(("freeze", "models"), [(None, 1), (True, 2)])
def test_modules_that_share_a_graph_keep_their_own_weights(freeze, models, compiles):
    layers, x = [nn.Linear(4, 4) for _ in range(2)], torch.randn(2, 4)
    fast = compiled(lambda layer, x: layer(x), freeze=freeze)
    for layer in layers * 3:
        assert_close(fast(layer, x), layer(x))
    assert len(compiles) == models


def test_weights_that_keep_changing_become_inputs(compiles):
    layer, x = nn.Conv1d(4, 4, 1), torch.randn(2, 4, 3)
    fast = compiled(layer)
    with pytest.warns(FallbackWarning, match="1 parameters or buffers keep changing"):
        for _ in range(8):
            layer.bias += 1
            assert_close(fast(x), layer(x))
    assert len(compiles) == 4


def test_updates_layouts_and_shared_memory_are_as_in_eager():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x.sum(0)
            x[0] *= 2
            y = x + self.total
            return y, y[1:].T, x[1], (x * 3).T

    ours, theirs, x = Counter(), Counter(), torch.randn(3, 4).T
    fast, same = compiled(ours), x.clone()
    for _ in range(2):
        with torch.inference_mode():
            got, want = fast(x), theirs(same)
            for results in (got, want):
                results[1].add_(1), results[2].add_(1)
        assert_close((got, x, ours.total), (want, same, theirs.total), check_stride=True)


def test_bfloat16_crosses_without_copies():
    x = torch.randn(4, 16).bfloat16()
    assert as_tensor(as_array(x)).data_ptr() == x.data_ptr()
    layer = nn.Linear(16, 8).bfloat16()
    assert_close(compiled(layer)(x), layer(x))


def test_gradients_and_unknown_operators_fall_back_aloud():
    layer, x = nn.Linear(4, 4), torch.rand(2, 4)
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="no gradients"):
        compiled(layer)(x).sum().backward()
    assert_close(layer.bias.grad, torch.full((4,), 2.0))
    with pytest.warns(FallbackWarning, match="aten.digamma"):
        assert_close(compiled(lambda x: x.digamma() + 1)(x), x.digamma() + 1)
    with pytest.raises(Exception, match="aten.lgamma"):
        compiled(lambda x: x.lgamma(), fallback=False)(x)


def test_options_and_threads_reach_the_compiler(compiles, monkeypatch):
    layer, x = nn.Linear(256, 256), torch.randn(2, 256)
    fast = compiled(layer, precision="int8")
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        assert 1e-4 < (fast(x) - layer(x)).abs().max() < 0.05
    assert compiles == [1, 2]
    with pytest.raises(Exception, match="unknown option 'speed'"):
        compiled(copy.deepcopy(layer), speed=11)(x)
    with pytest.raises(Exception, match="freeze is True, False or None"):
        compiled(copy.deepcopy(layer), freeze="no")(x)


def test_assertions_on_values_are_checked():
    def only_checks(x):
        torch._assert_async(x.sum() > 0, "the sum is positive")  # as Dynamo writes `assert`

    fast, labels = compiled(lambda x: nn.functional.one_hot(x, 3)), torch.tensor([2, 0])
    assert fast(labels).tolist() == [[0, 0, 1], [1, 0, 0]]
    with pytest.raises(InputError, match="assertion"):
        fast(labels + 1)
    fast = compiled(only_checks)
    fast(labels)
    with pytest.raises(InputError, match="the sum is positive"):
        fast(-labels)
