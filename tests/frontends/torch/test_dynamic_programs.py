"""Spectra, masks, state, control flow and autocast, against eager PyTorch."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch._higher_order_ops.while_loop import while_loop
from torch.export import Dim
from torch.testing import assert_close

import kernweave
from kernweave.frontends.formats import open_model_file
from kernweave.frontends.sources import locate
from kernweave.frontends.torch.tensors import as_array, as_tensor
from kernweave.ir.interpreter import interpret
from kernweave.support.errors import InputError, UnsupportedError
from tests.helpers.torch_compiling import compiled, fresh_compiler  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::kernweave.torch_backend.FallbackWarning")


class Program(nn.Module):
    """Calls `function(module, x)`, and has a layer and any buffers for it to use."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.function, self.layer = function, nn.Linear(8, 8)
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return tuple(self.function(self, x))


def export(module, x, open_axis=None):
    shapes = None if open_axis is None else ({open_axis: Dim.AUTO},)
    return torch.export.export(module, (x,), dynamic_shapes=shapes)


def through_a_file(program):
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def interpreted(program):
    graph = open_model_file(locate(program)).convert(None).graph
    return lambda feeds: interpret(graph, feeds)


def check(run, module, *inputs, **tolerance):
    for x in inputs:
        found = run({"x": as_array(x)})
        for (name, got), want in zip(found.items(), module(x), strict=True):
            assert_close(
                as_tensor(np.array(got)),
                torch.as_tensor(want).resolve_conj().resolve_neg(),
                equal_nan=True,
                msg=lambda text, name=name: f"{name}: {text}",
                **tolerance or {"atol": 1e-4, "rtol": 1e-4},
            )


def transforms(_, x):
    z, window = torch.complex(x, x.flip(0)), torch.hann_window(6)
    yield from (f(x, norm="ortho") for f in (fft.rfft, fft.fft, fft.ifft, fft.ihfft, fft.rfft2))
    yield from (f(z, norm="forward") for f in (fft.fft, fft.ifft, fft.irfft, fft.hfft, fft.irfft2))
    yield from (fft.rfft(x, 5, 0), fft.irfft(z, 7), fft.ifftn(z), fft.fftshift(fft.fft2(z, (3, 9))))
    yield fft.irfft(fft.rfft(x.double()) * 2)
    yield (spectra := torch.stft(x, 6, 2, window=window, return_complex=True))
    yield torch.istft(spectra, 6, 2, window=window)
    yield from (fft.fftfreq(5, 0.1), fft.fftfreq(6), fft.rfftfreq(6), torch.kaiser_window(5))
    yield from (torch.hamming_window(5, False), torch.blackman_window(5), torch.bartlett_window(4))


def complex_arithmetic(_, x):
    z, w = torch.polar(x.abs(), x * 3), torch.view_as_complex(x.reshape(4, 4, 2)).repeat(1, 2)
    yield from (z + w, z - 1j, x - z, z * w, x * z, z * (2 + 1j), z / w, x / z, z / 2, -z, x * 1j)
    yield from (z.abs(), z.angle(), z.conj(), z.conj().imag, z.sgn(), z.exp(), z.log(), z.sqrt())
    yield from (z**2, z**0.3, z**w, z.reciprocal(), z == w, z != z, z.bool(), x.angle())
    yield from (z.mH @ w, torch.einsum("ij,kj->ik", z, w), F.linear(z, w, z[0, :4]), z.norm())
    yield from (z.sum(0), z.mean(), z.cumsum(1), torch.cat([z, x, x.long()]), F.pad(z, (1, 2)))
    yield from (torch.where(x > 0, z, 2j), z[x > 0], z[[2, 0]], *z.split(3), torch.ones_like(z))
    yield from (torch.view_as_real(z), torch.full((2,), 1 - 2j), (z * 1e30).abs(), (z * 0).sqrt())
    # The signs of a silenced bin's zeros decide its angle, and a zero part outlasts an overflow.
    yield from ((z * (x > 0)).angle(), torch.complex(x.abs() + 200, x * 0).exp().imag)


def masks(_, x):
    mask, rows, y, added = x > 0.5, x[:, 0] > 0.5, x.clone(), x.clone()
    y[mask] = x[mask] * 2
    y[rows, 1] = x[rows, 2]
    yield from (y, added.index_put_((mask,), torch.tensor(3.0), True), x[mask], x[rows][:2])
    yield from (x[:, x[0] > 0.5], x.view(-1, 2, 4)[mask[:, :2], 1:], x.masked_select(mask[0]))
    yield from (mask.nonzero(), *torch.where(mask), x[rows].sum(0), x[mask].softmax(0))
    yield from (torch.arange(mask.sum().item()), x * x.max().item(), mask.any().item())
    yield from (*x.round().unique(return_inverse=True, return_counts=True), x.log().unique())
    yield from (mask.long().unique(dim=0), x[0].repeat_interleave(mask.sum(0)))
    yield mask.sum(0).bincount(minlength=2)


@pytest.mark.parametrize("family", [transforms, complex_arithmetic, masks])
def test_operators_match_eager(family):
    module, x = Program(family), torch.randn(4, 8)
    check(interpreted(export(module, x)), module, x, *[-x.abs()] * (family is masks))


@pytest.mark.slow
def test_a_saved_filter_takes_complex_inputs_of_any_length():
    def function(self, x):
        spectrum = fft.fft(x, dim=0) * self.response
        return spectrum.T, spectrum.abs()

    module = Program(function, response=torch.randn(3, dtype=torch.complex64))
    first, second = (torch.randn(n, 3, dtype=torch.complex64) for n in (6, 37))
    check(kernweave.compile(through_a_file(export(module, first, 0))).run, module, first, second)


def test_torch_compile_takes_spectra_masks_and_numbers_from_data():
    def function(x, z):
        spectrum = fft.rfft(x) * z
        return (
            spectrum,
            fft.irfft(spectrum.conj())[x > 0],
            (x > 0).sum().item(),
            torch.where(x > 0),
            x.max().item(),
        )

    fast, z = torch.compile(function, backend="kernweave", fullgraph=True), torch.randn(5) * 1j
    for x in (torch.randn(2, 8), -torch.ones(2, 8)):
        assert_close(fast(x, z), function(x, z))
    assert_close(fast(x, z.conj()), function(x, z.conj()))


def branches(self, x):
    def negative(x):
        kept = x[x[:, 0] < -0.2]
        return kept - 1, torch.cond(x[0, 0] < -1, torch.sin, torch.cos, (x,))

    yield from torch.cond(x.sum() > 0, lambda x: (self.layer(x)[:2], x * 2), negative, (x,))
    yield torch.cond(x.shape[0] > 4, lambda: x + x.shape[0], lambda: x - 1)


def loops(self, x):
    def halve(turns, y):
        return turns + 1, torch.cond(turns % 2 == 0, lambda: y / 2, lambda: y / 3)

    yield from while_loop(lambda turns, y: y.abs().max() > 1, halve, (torch.tensor(0), x * 3))
    yield from while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, self.layer(y) + n), (0, x + 1))


def scans(self, x):
    yield from scan(lambda old, row: (self.layer(old) + row, old * row), x[0] * 2, x)
    yield map_rows(lambda row: row.flip(0) + 1, x)


@pytest.mark.slow
@pytest.mark.parametrize("function", [branches, loops, scans])
def test_control_flow_matches_eager(function):
    module, x = Program(function), torch.rand(5, 8)
    program = export(module, x, 0)
    # PyTorch cannot save a loop that carries a Python integer.
    model = kernweave.compile(program if function is loops else through_a_file(program))
    check(model.run, program.module(), x, -x[:3] * 9, x / 9 - 0.1, -x - 1)


def test_graphs_that_differ_only_within_a_branch_are_told_apart(compiles):
    x = torch.ones(2)
    for step in (1, 2):
        torch.compiler.reset()
        fast = compiled(lambda x, n=step: torch.cond(x.sum() > 0, lambda: x + n, lambda: x * 3))
        assert_close((fast(x), fast(-x)), (x + step, -x * 3))
    assert len(compiles) == 2


def test_all_that_is_missing_within_branches_is_named():
    module = Program(
        lambda _, x: [torch.cond(x.erfinv().sum() > 0, torch.digamma, torch.lgamma, (x,))]
    )
    with pytest.raises(UnsupportedError, match=r"(?s)erfinv.*digamma.*lgamma"):
        kernweave.compile(export(module, torch.ones(2)))
    with pytest.raises(UnsupportedError, match="aten.tanh with complex numbers"):
        kernweave.compile(export(Program(lambda _, x: [(x * 1j).tanh()]), torch.ones(2)))
    with pytest.raises(UnsupportedError, match="an updated input in a program with control flow"):
        kernweave.compile(export(Program(lambda _, x: [x.add_(1)[x > 0]]), torch.ones(2)))


def test_a_number_that_is_too_large_or_breaks_a_check_is_refused():
    def function(_, x):
        torch._check((n := x[0].item()) != 5)
        return [x + n]

    model = kernweave.compile(export(Program(function), torch.tensor([1, 2])))
    assert model(x=[-3, 4])["output"].tolist() == [-6, 1]
    for number, reason in [(2**60, "too large"), (5, "only for some sizes")]:
        with pytest.raises(InputError, match=reason):
            model(x=[number, 0])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[x > 0].max(), "no elements"),
        (lambda x: x[x > 0].min(), "no elements"),
        (lambda x: x.bincount(), "a count cannot be negative"),
    ],
)
def test_data_that_eager_refuses_is_refused(function, reason):
    module, good, bad = Program(lambda _, x: [function(x)]), *torch.tensor([[3, 1], [0, -2]])
    run = kernweave.compile(export(module, good)).run
    check(run, module, good)
    with pytest.raises(RuntimeError):
        module(bad)
    with pytest.raises(InputError, match=reason):
        run({"x": bad.numpy()})


def streaming(self, x):
    self.total += x[x > 0].sum()
    self.steps += 1
    joined = torch.cat([self.past, x])
    self.past.copy_(joined[-2:])
    return joined * self.steps, self.total.clone(), self.past[x[:1].long()]


def test_updated_buffers_carry_on_from_call_to_call(tmp_path):
    buffers = {"total": torch.zeros(()), "steps": torch.tensor(3), "past": torch.tensor([1.0, 2])}
    module, chunks = Program(streaming, **buffers), [torch.rand(n) - 0.3 for n in (3, 5, 2)]
    first = copy.deepcopy(module)
    model = kernweave.compile(export(copy.deepcopy(module), chunks[0], 0))
    assert [x.name for x in model.inputs] == ["x"] and len(model.outputs) == 3
    check(model.run, module, *chunks)
    with pytest.raises(InputError, match="out of range"):
        model(x=[7.0, 1.0])
    check(pickle.loads(pickle.dumps(model)).run, copy.deepcopy(module), *chunks)
    check(model.run, module, *chunks)
    model.save(tmp_path / "model.kw")
    check(kernweave.load(tmp_path / "model.kw").run, first, *chunks)


def test_an_updated_buffer_that_shares_memory_is_refused():
    both = np.zeros(3, np.float32)  # PyTorch itself notices only a shared storage
    a, b = map(torch.from_numpy, (both[:2], both[1:]))
    module = Program(lambda self, x: [self.a.add_(x) + self.b], a=a, b=b)
    with pytest.raises(kernweave.KernweaveError, match="shares its memory: 'a'"):
        kernweave.compile(export(module, torch.ones(2)))


def mixed(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = self.layer(x)
        with torch.autocast("cpu", enabled=False):
            exact = self.layer(x)
        image = F.conv1d(x[None], x[:2, :4, None])
        return y, exact, y @ x.T, (y + 100) - 100, self.layer(y.relu()) + x, image


@pytest.mark.parametrize("way", ["torch.compile", "a file"])
def test_autocast_regions_round_as_eager_does(way):
    module, x = Program(mixed), torch.randn(4, 8)
    if way == "torch.compile":
        assert_close(compiled(module)(x), module(x))
    else:
        check(kernweave.compile(through_a_file(export(module, x))).run, module, x, rtol=None)


def test_the_callers_autocast_reaches_torch_compile_but_not_an_exported_program():
    module, x = Program(lambda self, x: [self.layer(x) + 100 - 100]), torch.randn(4, 8)
    fast, program = compiled(module), export(module, x)
    with torch.autocast("cpu", torch.float16):
        assert_close(fast(x), module(x))
        model = kernweave.compile(program)
    assert_close(fast(x), module(x))
    check(model.run, module, x)


@pytest.mark.slow
@pytest.mark.parametrize(("norm_first", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_autocast_reaches_into_a_fused_encoder_layer(norm_first, dtype):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x = torch.randn(2, 3, 8, dtype=dtype)
    with torch.no_grad(), torch.autocast("cpu"):
        assert_close(compiled(layer)(x), layer(x), atol=0.03, rtol=0.02)
