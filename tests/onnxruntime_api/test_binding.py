"""`OrtValue` and I/O binding. Most tests run on both engines, so ONNX Runtime checks the test."""

import numpy as np
import pytest

import kernweave
from kernweave import KernweaveError
from kernweave.onnxruntime_api.binding import IOBinding
from tests.onnxruntime_api.engines import (
    BRANCH,
    NEGATION,
    TWO_HEADS,
    X,
    assert_same,
    both_engines,
    session_of,
)

PAIR = "g (float[n] x, bool flag) => (float[n] y, float[n] z) { y = Neg(x) z = Add(x, y) }"
REVERSAL = """g (float[n] x, bool flag) => (float[n] y)
<int64[1] back = {-1}, int64[1] end = {-9999}, int64[1] axis = {0}>
{ y = Slice(x, back, end, axis, back) }"""


def bind(method, **arrays):
    for name, x in arrays.items():
        method(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)


@both_engines
def test_a_value_shares_its_arrays_memory(ort):
    value = ort.OrtValue.ortvalue_from_numpy(array := X.reshape(2, 2).copy())
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 2], "tensor(float)", 1)
    assert (value.device_name(), value.tensor_size_in_bytes()) == ("cpu", 16)
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence()
    views = np.from_dlpack(value), np.asarray(value), ort.OrtValue.from_dlpack(array).numpy()
    assert {x.ctypes.data for x in views} == {value.data_ptr(), array.ctypes.data}
    value.update_inplace(-array)
    (other := ort.OrtValue.ortvalue_from_shape_and_type([2, 2], 1)).update_inplace(value)
    assert_same([array, other.numpy()], [-X.reshape(2, 2)] * 2)


def test_copy_tensors():
    kernweave.copy_tensors([kernweave.OrtValue(X)], [kernweave.OrtValue(copy := X * 0)])
    assert_same([copy], [X])


@both_engines
def test_values_go_in_and_out_of_runs(ort):
    session, value = session_of(ort, NEGATION), ort.OrtValue.ortvalue_from_numpy(X)
    (negated,) = session.run_with_ort_values(["y"], {"x": value})
    assert_same([negated.numpy(), *session.run(None, {"x": negated})], [-X, X])


@pytest.mark.parametrize("text", [PAIR, BRANCH])
@both_engines
def test_bound_memory_is_read_and_written_at_each_run(ort, text):
    session, x, room = session_of(ort, text), X.copy(), np.full(10, 9, np.float32)
    binding, flag = session.io_binding(), np.array(True)
    bind(binding.bind_input, x=x, flag=flag)
    bind(binding.bind_output, z=room[1:5], y=room[5:9])
    for _ in range(3):
        x += 1
        session.run_with_iobinding(binding)
        assert room.tolist() == [9, 0, 0, 0, 0, *-x, 9]
    assert [x.data_ptr() for x in binding.get_outputs()] == [room[n:].ctypes.data for n in (1, 5)]
    copies = binding.copy_outputs_to_cpu()
    assert_same(copies, [x * 0, -x])
    assert not np.shares_memory(copies[0], room)


@pytest.mark.parametrize("size", [4, 100_000])
@pytest.mark.parametrize("text", [PAIR, BRANCH])
def test_kernels_write_straight_into_bound_memory(text, size, monkeypatch):
    results = {}
    monkeypatch.setattr(IOBinding, "_receive", lambda _, found: results.update(found))  # No copies.
    session, x = session_of(kernweave, text), np.arange(size, dtype=np.float32)
    binding, y, z, flag = session.io_binding(), np.ones_like(x), np.ones_like(x), np.array(True)
    bind(binding.bind_input, x=x, flag=flag)
    bind(binding.bind_output, y=y, z=z)
    session.run_with_iobinding(binding)
    assert_same([y, z], [-x, x * 0])
    assert np.shares_memory(results["y"], y) and np.shares_memory(results["z"], z)


def test_an_output_that_is_an_input_passed_through_reaches_its_memory():
    session, y, flag = session_of(kernweave, BRANCH), X * 0, np.array(False)
    binding = session.io_binding()
    bind(binding.bind_input, x=X, flag=flag)
    bind(binding.bind_output, y=y)
    session.run_with_iobinding(binding)
    assert_same([y], [X])


@pytest.mark.parametrize("shift", [-50, 0, 50, 999])
def test_an_output_may_lie_over_an_input(shift):
    session, room = session_of(kernweave, REVERSAL), np.arange(3000, dtype=np.float32)
    binding, x, y = session.io_binding(), room[500:1500], room[500 + shift : 1500 + shift]
    binding.bind_cpu_input("x", x)
    binding.bind_cpu_input("flag", np.array(True))
    bind(binding.bind_output, y=y)
    for _ in range(2):
        wanted = x[::-1].copy()
        session.run_with_iobinding(binding)
        assert_same([y], [wanted])


@both_engines
def test_a_state_goes_round_through_outputs_that_the_session_allocates(ort):
    session, state = session_of(ort, NEGATION), ort.OrtValue.ortvalue_from_numpy(X)
    binding, states = session.io_binding(), []
    for _ in range(3):
        binding.bind_ortvalue_input("x", state)
        binding.bind_output("y")
        assert not binding.get_outputs()[0].has_value()
        session.run_with_iobinding(binding)
        states += binding.copy_outputs_to_cpu()
        state = ort.OrtValue.ortvalue_from_numpy(states[-1])
    assert_same(states, [-X, X, -X])
    binding.bind_ortvalue_output("y", kept := ort.OrtValue.ortvalue_from_numpy(X * 0))
    binding.bind_cpu_input("x", X * 2)
    session.run_with_iobinding(binding)
    assert_same([kept.numpy()], [X * -2])


def test_only_bound_outputs_are_computed_and_their_sizes_may_change():
    binding = (session := session_of(kernweave, TWO_HEADS.replace("[4]", "[n]"))).io_binding()
    binding.bind_cpu_input("i", np.int64([9]))
    binding.bind_output("near")
    for x in (X, X[:2], X[:0], X[::2]):
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [-x])


def test_mistakes_in_binding():
    binding = (session := session_of(kernweave, NEGATION)).io_binding()
    for shape, address in [([4], 0), ([-1], X.ctypes.data), ([2**62, 8], X.ctypes.data)]:
        with pytest.raises(KernweaveError, match="'x' cannot be bound"):
            binding.bind_input("x", "cpu", 0, np.float32, shape, address)
    with pytest.raises(KernweaveError, match="cannot lie on 'cuda'"):
        binding.bind_output("y", "cuda")
    with pytest.raises(KernweaveError, match="read-only"):
        binding.bind_ortvalue_output("y", kernweave.OrtValue(np.frombuffer(bytes(8), np.float32)))
    with pytest.raises(KernweaveError, match="no output is bound"):
        session.run_with_iobinding(binding)
    with pytest.raises(KernweaveError, match="this session's"):
        session_of(kernweave, NEGATION).run_with_iobinding(binding)


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_an_unchanged_binding_follows_its_arrays_and_survives_an_error(step):
    text = "g (float[n, m] x, int64[1] i) => (float[1, m] y) { y = Gather(x, i) }"
    session, index = session_of(kernweave, text), np.int64([0])
    x, binding = np.zeros((2, 4 * step), "f")[:, ::step], session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_cpu_input("i", index)
    binding.bind_output("y")
    for turn in range(9):
        x[...], index[0] = np.arange(8).reshape(x.shape) + turn, turn % 2
        if turn == 5:
            index[0] = 2
            with pytest.raises(RuntimeError, match="index 2 is out of range"):
                session.run_with_iobinding(binding)
            if step == 1:
                x.resize(4, 2)  # in place
            continue
        session.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [x[index]])


def test_an_unchanged_binding_notices_arrays_that_move_or_change_their_form():
    session = session_of(kernweave, "g (float[n] x) => (float[n] y) { y = Neg(x) }")
    x, y, binding = np.ones(4, "f"), np.zeros(4, "f"), session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", kernweave.OrtValue.ortvalue_from_numpy(y))
    for turn in range(5):
        if turn == 4:
            x.resize(1 << 24, refcheck=False)
            x.resize(4, refcheck=False)
        x[:] = turn
        session.run_with_iobinding(binding)
        assert (y == -turn).all()
    y.resize(2, 2, refcheck=False)
    with pytest.raises(RuntimeError, match="is bound as"):
        session.run_with_iobinding(binding)
