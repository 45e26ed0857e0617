"""`kernweave verify` on recorded cache traces, and on a small one that is worked out here."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks import SHARED

RECORDED = SHARED / "samples" / "qsa_cache_traces.jsonl"


def numbers(shape, step, factor, shift):
    return ((factor * np.arange(np.prod(shape)).reshape(shape) + 39 * step + shift) % 257) / 128 - 1


def appended(step, tokens):
    """The keys, the values, the raw keys and the one pooled key of an append."""
    by_head = [numbers((1, tokens, 2, 256), step, 17, k).swapaxes(1, 2) for k in (47, 60)]
    factor = 17 << step % 2
    return [
        *by_head,
        numbers((1, tokens, 3), step, factor, 21),
        numbers((1, 1, 3), step, factor, 34),
    ]


def small_trace():
    """Appends 3 tokens, trims 2, appends 1 and takes the view, without the use of a cache."""
    first, second = appended(0, 3), appended(3, 1)
    trimmed = [x[..., :1, :] for x in first[:3]]
    last = [*(np.concatenate(x, -2) for x in zip(trimmed, second, strict=False)), second[3]]
    whole = [np.zeros((*x.shape[:-2], 256, x.shape[-1])) for x in first]
    for buffer, old, new in zip(whole, first, last, strict=True):
        buffer[..., : old.shape[-2], :] = old
        buffer[..., : new.shape[-2], :] = new
    whole.append(whole[3].swapaxes(1, 2)[None])
    view = last[3].swapaxes(1, 2)[None]
    arrays = [*whole, *first, *[*whole, *trimmed] * 2, *whole, *last, view, *whole, *last]
    calls = [("append", 3, 3), ("trim", 2, 1), ("snapshot", 0, 1), ("append", 1, 2), ("view", 0, 2)]
    same = {"capacities": [256] * 5, "reserved": [0, 0], "nbytes": 2 * 256 * (1024 + 6)}
    actions = [
        {"action": name, "a": a, "b": 0, "offset": offset, "pooled_len": offset // 2, **same}
        for name, a, offset in calls
    ]
    actions[1]["trimmed"] = 2
    return {
        "sha256": [hashlib.sha256(x.astype("<f4").tobytes()).hexdigest() for x in arrays],
        "ratio": 2,
        "dim": 3,
        "dtype": "float16",
        "actions": actions,
        "shapes": [list(x.shape) for x in arrays],
    }


LINE = json.dumps(small_trace())


def write_with_second_line(old, new):
    assert old in LINE
    Path("t").write_text(f"{LINE}\n{LINE.replace(old, new, 1)}\n")


@pytest.mark.skipif(not RECORDED.exists(), reason="the shared samples are absent")
def test_every_recorded_trace_replays_exactly(cli):
    report = cli(f"verify {RECORDED} --json")
    assert report["agrees"] and (report["traces"], report["actions"]) == (16, 240)
    assert [x["agreeing"] for x in report["fields"].values()] == [*[240] * 5, 32, 1896, 1896]


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE}\n{LINE}".encode(),
        f"\r\n{LINE}\r\n\r\n{LINE}\r\n".encode("utf-16"),
        f"{LINE}\n".encode("utf-8-sig") * 2,
        json.dumps(small_trace(), indent=2).encode() * 2,
        f"[{LINE},{LINE}]".encode(),
    ],
    ids=["plain", "windows", "joined", "indented", "list"],
)
def test_a_trace_is_told_from_its_content_however_it_was_saved(cli, content):
    Path("model.onnx").write_bytes(content)
    assert cli("verify model.onnx").endswith("the cache agrees with 2 traces (10 actions)\n")


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ('"offset": 1', '"offset": 2', "actions[1].offset"),
        ('"pooled_len": 0', '"pooled_len": 1', "actions[1].pooled_len"),
        ("[256, 256, 256, 256, 256]", "[256, 256, 256, 256]", "actions[0].capacities"),
        ("[0, 0]", "[0, 1]", "actions[0].reserved"),
        ('"float16"', '"float32"', "actions[0].nbytes"),
        ('"trimmed": 2', '"trimmed": 1', "actions[1].trimmed"),
        ("[1, 256, 3]", "[1, 3, 256]", "shapes[2]"),
        (small_trace()["sha256"][6], "0" * 64, "sha256[6]"),
    ],
)
def test_a_difference_is_named_by_line_and_field(cli, old, new, field):
    write_with_second_line(old, new)
    report = cli("verify t --json", 3)
    assert not report["agrees"] and report["differing_lines"] == [2]
    assert report["first_differences"][0]["field"] == field
    assert f"\nline 2: {field} (" in cli("verify t", 3)


@pytest.mark.parametrize("count", [0, 43, 45])
def test_the_number_of_arrays_has_to_agree(cli, count):
    trace = small_trace()
    Path("t").write_text(
        json.dumps(trace | {x: (trace[x] * 2)[:count] for x in ("shapes", "sha256")})
    )
    assert f"(the number of arrays): recorded {count}, replayed 44" in cli("verify t", 3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"ratio": 2,', '"ratio": 2', "not valid JSON"),
        ('"ratio": 2,', "", "'ratio' is missing"),
        ('"ratio": 2', '"ratio": 2, "ratio": 2', "'ratio' appears twice"),
        ('"ratio": 2', '"ratio": 0', "ratio: expected a whole number of 1 or more"),
        ('"dim": 3', '"dim": 513', "dim: an index key has 513 numbers, and the limit is 512"),
        ('"float16"', '"int8"', "dtype: expected one of"),
        ('"view"', '"evict"', "actions[4].action: expected one of append"),
        ('"snapshot"', '"restore"', "actions[2]: no snapshot comes before it"),
        ('"a": 3', '"a": -3', "actions[0].a: expected a whole number of 0 or more"),
        ('"a": 3', '"a": 262145', "actions[0]: the cache would have 262,145 rows"),
        ('"view", "a": 0', '"ensure", "a": 262143', "actions[4]: the cache would have 262,145"),
        ('"view", "a": 0, "b": 0', '"reserve", "a": 0, "b": 1e9', "actions[4]: the cache would"),
        ('"sha256": ["', '"sha256": ["x', "sha256[0]: expected 64 hexadecimal digits"),
        ('"shapes": [', '"shapes": [[], ', "sha256: it has 44 digests for 45 shapes"),
        ('"actions": [', '"actions": [], "x": [', "actions: there is no action"),
    ],
)
def test_a_bad_line_is_named(cli, old, new, message):
    write_with_second_line(old, new)
    shown = cli("verify t", 1)
    assert shown.startswith("kernweave: t: line 2") and message in shown


def test_a_file_that_asks_for_too_much_work_is_refused_before_any(cli):
    Path("t").write_text((LINE.replace('"a": 3', '"a": 262144') + "\n") * 7)
    assert "t: line 7: actions[2]: the actions so far span 8,650,752 rows" in cli("verify t", 1)


def test_options_for_models_are_refused(cli):
    Path("t").write_text(LINE)
    assert "--precision: it does not apply to a cache trace" in cli("verify t --precision f16", 2)
