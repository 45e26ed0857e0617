"""A model with control flow runs in one native call, which finds its own memory and can stop."""

import ctypes
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kernweave
from kernweave.runtime import routine
from kernweave.runtime.recycling import LARGE_OUTPUT
from kernweave.support.errors import InputError, SizeError
from tests.helpers.checks import assert_identical, only
from tests.helpers.control_nets import branch, loop, tensor
from tests.helpers.nets import Net
from tests.helpers.processes import call_isolated
from tests.helpers.skips import unsuitable


@pytest.fixture(scope="module")
def shuffling():
    """Three vectors change places and lengths at each turn, and one of them is also stacked."""
    net = Net()
    x, turns, flag = net.input(["n"], "int32"), net.input([], "int64"), net.input([], "bool")

    def body(turn, going, a, b, c, last_turn):
        joined = net.Slice(net.Concat(b, net.Neg(a), axis=0), [1], [150_000])
        return [going, c, a, joined, turn, net.Add(x, net.Cast(last_turn, to=6))]

    kinds = [*[tensor("int32")] * 3, tensor("int64", [])]
    a, b, c, _, stack = loop(net, turns, True, [x, x, net.Abs(x), np.int64(-1)], body, 5, kinds)
    chosen = branch(net, flag, lambda: [x], lambda: [net.Mul(c, np.int32(3))])
    return kernweave.compile(net.model(a, b, net.Identity(a), stack, chosen), threads=2)


def check_shuffling(model, length, turns, flag):
    x = np.arange(length, dtype=np.int32) - 7
    a, b, c = x, x, abs(x)
    for _ in range(turns):
        a, b, c = c, a, np.concatenate([b, -a])[1:150_000]
    stack = x + np.arange(-1, turns - 1, dtype=np.int32)[:, None]
    got = model(x0=x, x1=turns, x2=flag)
    assert_identical(got, dict(zip(got, [a, b, a, stack, x if flag else 3 * c], strict=True)))
    arrays = [x, *got.values()]
    assert not any(np.shares_memory(y, z) for n, y in enumerate(arrays) for z in arrays[:n])
    return got


lengths = st.sampled_from([0, 1, 2, 47, 1000, LARGE_OUTPUT // 4, 70_001, 200_000])


@settings(max_examples=50)
@given(st.lists(st.tuples(lengths, st.integers(0, 12), st.booleans()), min_size=1, max_size=4))
def test_any_call_may_follow_any_other_and_leaves_earlier_results_alone(shuffling, calls):
    results = [check_shuffling(shuffling, *call) for call in calls * 2]
    copies = [{name: x.copy() for name, x in outputs.items()} for outputs in results]
    check_shuffling(shuffling, 70_001, 5, False)
    for outputs, copy in zip(results, copies, strict=True):
        assert_identical(outputs, copy)


def test_concurrent_calls(shuffling):
    calls = [(length, turns, bool(turns % 2)) for length in (3, 70_001) for turns in range(12)]
    with ThreadPoolExecutor(6) as executor:
        assert len(list(executor.map(lambda x: check_shuffling(shuffling, *x), calls * 3))) == 72


@pytest.fixture
def allocations(shuffling, monkeypatch):
    """The sizes that the code asks its allocator for, and the blocks that it has not freed."""
    libc, sizes, live = ctypes.CDLL(None), [], set()
    libc.aligned_alloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    def allocate(alignment, size):
        sizes.append(size)
        if len(sizes) == allocate.failing:
            return None
        live.add(block := libc.aligned_alloc(ctypes.c_size_t(alignment), ctypes.c_size_t(size)))
        return block

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def free(block):
        live.remove(block)
        libc.free(block)

    allocate.failing, allocate.sizes, allocate.live = 0, sizes, live
    addresses = [ctypes.cast(x, ctypes.c_void_p).value for x in (allocate, free)]
    monkeypatch.setattr(shuffling, "_allocator", addresses)
    yield allocate
    del free  # It had to live until now.


def test_repeated_calls_need_no_allocator_and_none_leaks(shuffling, allocations):
    for _ in range(4):
        allocations.sizes.clear()
        check_shuffling(shuffling, 900_000, 9, False)
        assert not allocations.live
    assert not allocations.sizes


def test_a_failure_of_any_allocation_leaves_the_model_usable(shuffling, allocations):
    messages = set()
    for allocations.failing in range(1, 100):
        shuffling._peak, shuffling._large = 0, {}
        for memory in shuffling._idle:
            memory.arena.memory = None
        allocations.sizes.clear()
        try:
            check_shuffling(shuffling, 70_001, 4, False)
        except InputError as error:
            messages.add(str(error))
        else:
            break
        assert not allocations.live
    assert 5 < allocations.failing < 99
    assert all(x.startswith("not enough memory") and " node " in x for x in messages)
    assert any("stack the results of Loop" in x for x in messages)
    assert any("n = 70001 (axis 0 of input 'x0')" in x for x in messages)


def test_a_long_loop_reuses_its_memory():
    net = Net()

    def body(turn, going, state):
        return [going, net.Add(net.Slice(net.Concat(state, state, axis=0), [1], [6]), 1.0)]

    last = loop(net, net.input([], "int64"), True, [net.input([5])], body, 1)
    model = kernweave.compile(net.model(last))
    for turns in (10, 300_000):
        assert only(model(x0=turns, x1=np.zeros(5, "f"))).tolist() == [turns] * 5
        assert model._peak < 4096


def test_a_growing_state_does_not_keep_room_for_each_size_that_it_had():
    net = Net()

    def body(turn, going, state):
        return [going, net.Concat(state, np.ones(10_000, "f"), axis=0)]

    model = kernweave.compile(net.model(loop(net, 100, True, [net.input(["n"])], body, 1)))
    for _ in range(8):
        last = only(model(x0=np.ones(1, "f")))
    assert last.sum() == 1_000_001 and model._peak < 5 * last.nbytes


def test_the_work_of_a_call_is_never_too_much_to_count():
    """Each suppression counts as the most work that a step can do, since its time is unknown."""
    net = Net()
    boxes = net.input([1, 1, 4])

    def body(turn, going, total):
        scores = net.Reshape(net.cast(net.Add(turn, 1), "float32"), [1, 1, 1])
        return [going, net.Add(total, net.Size(net.NonMaxSuppression(boxes, scores, [1])))]

    total = loop(net, 5_000_000, True, [np.int64(0)], body, 1, tensor("int64", []))
    assert only(kernweave.compile(net.model(total))(x0=np.ones((1, 1, 4), "f"))) == 15_000_000


def test_a_call_is_one_native_call_and_only_a_long_one_leaves_the_main_thread(
    shuffling, monkeypatch
):
    threads, run = [], shuffling._run

    def noted(call):
        threads.append(threading.current_thread() is threading.main_thread())
        return run(call)

    check_shuffling(shuffling, 3, 1, True)
    monkeypatch.setattr(shuffling, "_run", noted)
    monkeypatch.setattr(shuffling, "_pace", routine.Pace())
    check_shuffling(shuffling, 3, 12, True)
    assert threads == [True]
    check_shuffling(shuffling, 2_000_000, 12, True)  # It goes over its budget, and starts again.
    assert threads == [True, True, False]


def endless_loops():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    found = []
    for step in (lambda net, x: x, lambda net, x: net.Tanh(x)):
        net = Net()

        def body(turn, going, state, net=net, step=step):
            return [going, step(net, state)]

        last = loop(net, None, net.input([], "bool"), [net.input([2])], body, 1)
        model = kernweave.compile(net.model(last))
        for _ in range(2):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                model(x0=True, x1=[1.0, 2.0])
            found.append(only(model(x0=False, x1=[1.0, 2.0])).tolist())
    return found


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason=unsuitable("sends itself a signal"))
def test_an_endless_loop_stops_on_ctrl_c():
    assert call_isolated(endless_loops) == [[1, 2]] * 4


def test_wrong_inputs_are_named_with_their_real_sizes():
    net = Net()
    x, y = net.input(["n"]), net.input(["m", 2])
    kept = net.Compress(x, net.Greater(x, 0.0), name="keep")
    joined = net.Concat(net.Unsqueeze(kept, [1]), y, axis=1, name="join")
    model, ones = kernweave.compile(net.model(joined)), np.ones((3, 2), "f")
    with pytest.raises(SizeError, match=r"'join'.* = 2 \(from Compress node 'keep'\), m = 3 "):
        model(x0=[1.0, -1.0, 2.0], x1=ones)
    with pytest.raises(InputError, match=r"'x1' must have shape \[m, 2\], but has \[3, 1\]"):
        model(x0=[1.0], x1=ones[:, :1])
    # The two wrong ranks add up to the right number of sizes.
    with pytest.raises(InputError, match=r"'x0' must have shape \[n\], but has \[3, 2\]"):
        model(x0=ones, x1=np.ones(2, "f"))
    with pytest.raises(InputError, match=r"'x1' must have shape \[m, 2\], but has \[1, 3, 2\]"):
        model(x0=[1.0], x1=ones[None])
    assert only(model(x0=[1.0, 2.0, 3.0], x1=ones))[:, 0].tolist() == [1, 2, 3]


def test_results_of_unequal_shapes_cannot_be_stacked():
    net = Net()

    def body(turn, going, state):
        return [going, (longer := net.Concat(state, state, axis=0)), longer]

    _, stack = loop(net, net.input([], "int64"), True, [net.input([1, 3])], body, 2)
    model, x = kernweave.compile(net.model(stack)), np.ones((1, 3), "f")
    assert only(model(x0=1, x1=x)).shape == (1, 2, 3)
    with pytest.raises(InputError, match=r"Loop.*cannot stack .* \[2, 3\] and \[4, 3\]"):
        model(x0=2, x1=x)


def test_each_turn_and_each_call_draws_other_random_numbers():
    net = Net()

    def body(turn, going, state):
        return [going, state, net.RandomUniformLike(state)]

    _, stack = loop(net, net.input([], "int64"), True, [net.input([50])], body, 2)
    model = kernweave.compile(net.model(stack))
    drawn = np.concatenate([only(model(x0=20, x1=np.zeros(50, "f"))) for _ in range(2)])
    assert len(np.unique(drawn)) > 0.99 * drawn.size and abs(drawn.mean() - 0.5) < 0.05


def test_a_profile_has_each_turn_with_its_own_sizes():
    net = Net()

    def body(turn, going, state):
        return [going, net.Concat(state, [1.0], axis=0, name="grow")]

    model = kernweave.compile(
        net.model(loop(net, net.input([], "int64"), True, [net.input(["n"])], body, 1))
    )
    records = model.profile({"x0": 5000, "x1": np.zeros(3, "f")})  # more than the first log holds
    growing = [x for x in records if any("grow" in source for source in x.sources)]
    assert [x.bytes for x in growing] == [4 * (2 * n + 1) for n in range(3, 5003)]
    assert all(x.tasks == 1 and x.start <= x.end for x in growing)
