"""Batching, the prefix cache and its budget, on tiny random models of three kinds."""

import gc
import json
import shutil
import stat

import numpy as np
import pytest

import kernweave
from kernweave import KernweaveError
from kernweave.generation.batching import disk_cache
from kernweave.generation.batching.disk_cache import DiskCache
from kernweave.generation.batching.prefix_cache import PrefixCache, bytes_of
from kernweave.generation.blocks import Block, Pool
from kernweave.generation.engine import Engine
from kernweave.generation.reply import Request
from kernweave.generation.sampling import Sampling
from kernweave.generation.speculation import policy
from kernweave.runtime.cpu import CpuModel
from kernweave.support.errors import ContextError
from tests.generation.test_engine import WINDOWED
from tests.generation.test_generation import steps  # noqa: F401
from tests.helpers.language_models import (
    DENSE,
    HYBRID,
    reference_logits,
    saved_from_config,
    saved_model,
)

END = 63  # ends a turn
ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
# Below 300 tokens, this is a plain model with full attention.
FULL = DENSE | {"model_type": "phi3", "pad_token_id": None, "rope_scaling": ROPE}
FULL |= {"original_max_position_embeddings": 300, "max_position_embeddings": 1200}
KINDS = ["full", "windowed", "hybrid"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Returns a function that gives our model of a kind, and the reference model."""
    made = {}

    def model(kind):
        if kind not in made:
            folder = tmp_path_factory.mktemp(kind)
            if kind == "hybrid":
                reference = saved_model(folder, "qwen4_exp", **HYBRID)
            else:
                reference = saved_from_config(folder, FULL if kind == "full" else WINDOWED)
            (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END}))
            made[kind] = kernweave.Decoder(folder, threads=2, chunk=100), reference
        return made[kind]

    return model


def words(count, seed):
    return np.random.default_rng(seed).integers(0, END, count).tolist()


def request(prompt, max_tokens=8, **options):
    return Request(prompt, Sampling(logit_bias={END: -np.inf}), max_tokens, **options)


def alone(decoder, prompt, max_tokens=8):
    options = {"logit_bias": {END: -np.inf}, "speculate": False}
    reply = decoder.generate(prompt, max_tokens=max_tokens, **options)
    reply.read()
    return reply.tokens


def answered(scheduler, *requests):
    replies = [scheduler.prepare(x) for x in requests]
    assert [x.error for x in scheduler.updates_of(replies) if x.is_last] == [None] * len(replies)
    return replies


def live_bytes():
    gc.collect()
    return sum(x.bytes.size for x in gc.get_objects() if type(x) is Block)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("blocks", [12, 1000], ids=["tight", "roomy"])
def test_any_traffic_gives_each_request_the_reply_that_it_gets_alone(
    models, kind, blocks, rng, monkeypatch, tmp_path
):
    decoder, take = models(kind)[0], Pool.take

    def full_of_nans(pool):
        block = take(pool)
        block.bytes[...] = 255
        return block

    monkeypatch.setattr(Pool, "take", full_of_nans)
    memory = blocks * sum(pool.size for pool in decoder._engine.pools.values())
    scheduler = decoder._scheduler(most_running=5, memory=memory, disk=tmp_path)
    texts, replies, cancelled, ended = [words(90, 0)], [], set(), []
    while len(replies) < 40 or not scheduler.is_idle:
        if len(replies) < 40 and rng.random() < 0.1:
            for _ in range(rng.integers(1, 4)):
                old = texts[rng.integers(len(texts))]
                kept = old[: rng.choice([len(old), rng.integers(len(old))])][:220]
                prompt = [*kept, END, *words(rng.choice([0, 5, 70]), len(replies))]
                replies.append(scheduler.prepare(request(prompt, int(rng.choice([1, 9, 90])))))
                scheduler.add(replies[-1])
                texts.append(prompt)
        if replies and rng.random() < 0.02 and (reply := replies[-rng.integers(2)]) not in ended:
            scheduler.cancel(reply)
            cancelled.add(reply)
        for update in scheduler.step():
            assert update.error is None and update.reply not in cancelled
            if update.is_last:
                ended.append(update.reply)
                texts.append(update.reply.request.prompt + update.reply.tokens)
        held = set(scheduler._roster.cache._holders) | scheduler._roster.running_blocks()
        assert sum(block.bytes.size for block in held) <= memory
    scheduler.close()
    assert set(ended) | cancelled == set(replies) and len(ended) > 25
    assert sum(reply.reused > 64 for reply in ended) > 5
    for reply in ended:
        assert reply.tokens == alone(decoder, reply.request.prompt, reply.request.max_tokens)


def test_eight_replies_share_each_step(models, steps):  # noqa: F811
    decoder, prompts = models("hybrid")[0], [words(10, n) for n in range(8)]
    want = [alone(decoder, prompt, 20) for prompt in prompts]
    steps.clear()
    replies = decoder.generate_many(prompts, max_tokens=20, logit_bias={END: -np.inf})
    assert [reply.tokens for reply in replies] == want and steps == [80] + [8] * 19


def test_many_prompts_take_the_options_of_one(models):
    decoder, prompts = models("full")[0], [words(5 + 9 * n, n) for n in range(7)]
    options = {"temperature": 0.8, "top_k": 0, "repetition_penalty": 1.3, "max_tokens": 30}
    for seeds, given in [([4] * 7, 4), (range(7), list(range(7)))]:
        replies = decoder.generate_many(iter(prompts), batch_size=3, seed=given, **options)
        for prompt, seed, reply in zip(prompts, seeds, replies, strict=True):
            single = decoder.generate(prompt, seed=seed, **options)
            assert (single.read(), single.tokens) == (reply.text, reply.tokens)
            assert single.report["stop_reason"] == reply.report["stop_reason"]
    assert decoder.generate_many([]) == []
    for given, options, message in [
        ([[1], [64]], {}, "prompt 1: tokens: index 64"),
        ("text", {}, "must be a list of prompts"),
        ([[1]], {"seed": [1, 2]}, "2 seeds for 1 prompts"),
        ([[1]], {"temprature": 1}, "'temprature' is not an option"),
        ([[1]], {"logit_bias": dict.fromkeys(range(64), -np.inf)}, "prompt 0: no token may"),
    ]:
        with pytest.raises(KernweaveError, match=message):
            decoder.generate_many(given, **options)


def test_a_long_prompt_holds_up_neither_replies_nor_a_short_prompt(models):
    scheduler = models("windowed")[0]._scheduler(speculate=False)
    talking, long, short = (
        scheduler.prepare(request(words(n, n), most)) for n, most in [(5, 99), (900, 1), (20, 1)]
    )
    scheduler.add(talking)
    scheduler.step()
    scheduler.add(long)
    scheduler.step()
    scheduler.add(short)
    count = 2
    while not long.stop_reason:
        read = long.read
        scheduler.step()
        count += 1
        assert len(talking.tokens) == count and 0 < long.read - read <= 100
        assert short.stop_reason or count < 4


def test_a_short_prompt_is_not_held_up_by_a_long_one_whose_start_it_shares(models):
    scheduler, longest = models("windowed")[0]._scheduler(), words(1000, 1)
    prompts = words(900, 0), longest, [*longest[:100], END, 1]
    replies = [scheduler.prepare(request(prompt, 1)) for prompt in prompts]
    first = next(scheduler.updates_of(replies)).reply
    assert first is replies[2] and first.reused == 100 and replies[0].read < 300


def test_the_room_that_marks_did_not_take_goes_to_a_waiting_reply(models):
    decoder = models("windowed")[0]
    scheduler = decoder._scheduler(memory=6 * sum(x.size for x in decoder._engine.pools.values()))
    replies = [scheduler.prepare(request([n, *words(9, n)], 30)) for n in range(2)]
    for reply in replies:
        scheduler.add(reply)
    assert [[x.reply for x in scheduler.step()] for _ in range(2)] == [replies[:1], replies]


def test_an_agents_next_question_is_read_from_the_end_of_its_last_one(models):
    """As with Qwen3.5, only the replies since the last question open with the reasoning's tag."""
    scheduler, opening, thinking = models("hybrid")[0]._scheduler(), [1, 2], [1, 2, 3, 4]
    history = [*words(600, 0), END, *words(20, 1), END, *opening, *words(20, 2), END]
    asked = prompt = [*history, *words(30, 3), END]
    for turn in range(12):
        (reply,) = answered(scheduler, request([*prompt, *thinking], 20))
        prompt = [*prompt, *thinking, *reply.tokens, END, *words(60, turn), END]
    next_question = [*asked, *opening, *words(40, 4), END, *thinking]
    other_chat = [*history[:601], *words(20, 5), END, *thinking]
    replies = answered(scheduler, request(next_question), request(other_chat))
    assert [reply.reused for reply in replies] == [len(asked), 601]


@pytest.mark.parametrize("kind", KINDS)
def test_a_chats_next_turn_reads_only_what_is_new(models, kind):
    decoder = models(kind)[0]
    scheduler, state = decoder._scheduler(), decoder.start()
    history = [*words(40, 0), END, *words(60, 1), END]
    first = [*history, 1, 2, 3]  # The template opens the reply in a way that history does not show.
    (reply,) = answered(scheduler, request(first, 150))
    decoder.generate(first, state=state, max_tokens=150, logit_bias={END: -np.inf}).read()
    kept = [*first, *reply.tokens, END, 7, 8]
    rewritten = [*history, 9, *reply.tokens[-20:], END, 7, 8]
    other = [*history[:41], *words(30, 5), END, 1]
    for prompt, reused in [(kept, 254), (rewritten, 102), (other, 41)]:
        (later,) = answered(scheduler, request(prompt))
        assert later.reused == reused and later.tokens == alone(decoder, prompt)
        fork = decoder.generate(prompt, state=state.fork(), logit_bias={END: -np.inf}, max_tokens=8)
        fork.read()
        assert fork.report["reused_tokens"] == reused and fork.tokens == later.tokens


@pytest.mark.parametrize("kind", KINDS)
def test_prompts_that_arrive_together_compute_their_common_start_once(models, kind):
    decoder, common = models(kind)[0], words(250, 0)
    scheduler, prompts = decoder._scheduler(), [[*common, n, *words(20, n)] for n in range(5)]
    replies = answered(scheduler, *map(request, prompts))
    assert [reply.reused for reply in replies] == [0] + [250] * 4
    assert [reply.tokens for reply in replies] == [alone(decoder, prompt) for prompt in prompts]
    assert scheduler.counts.computed_tokens == 250 + 5 * 21


def test_many_prompts_keep_few_sequences_and_still_compute_each_start_once(models, monkeypatch):
    decoder, held, keep = models("full")[0], [], PrefixCache.keep
    monkeypatch.setattr(PrefixCache, "keep", lambda *x: keep(*x) or held.append(len(x[0])))
    prompts = [[text, *words(99, text), n] for n in range(2) for text in range(8)]
    replies = decoder.generate_many(prompts, batch_size=2, max_tokens=1)
    assert [reply.report["reused_tokens"] for reply in replies] == [0] * 8 + [100] * 8
    assert max(held) == 2


def test_the_sequence_used_least_recently_is_evicted_and_its_memory_freed(models):
    decoder, before = models("full")[0], live_bytes()
    (pool,) = decoder._engine.pools.values()
    scheduler = decoder._scheduler(memory=7 * pool.size)
    a, b, c, d = ([n, *words(99, n)] for n in range(4))
    reused = [answered(scheduler, request(x))[0].reused for x in (a, b, c, a, d, a, b)]
    assert reused == [0, 0, 0, 99, 0, 99, 0]
    assert live_bytes() - before == scheduler.counts.memory_bytes <= 7 * pool.size
    scheduler.close()
    assert live_bytes() == before


def test_a_conversations_earlier_turns_are_evicted_before_other_conversations(models):
    decoder, other, history = models("full")[0], [0, *words(99, 0)], [1]
    (pool,) = decoder._engine.pools.values()
    scheduler = decoder._scheduler(memory=7 * pool.size)
    answered(scheduler, request(other))
    for turn in range(8):
        history += [*words(10, turn), END]
        answered(scheduler, request([*history, 62, 62]))
    assert answered(scheduler, request(other))[0].reused == 99


@pytest.mark.parametrize("kind", KINDS)
def test_replies_that_outgrow_the_budget_together_take_turns(models, kind):
    decoder, prompts = models(kind)[0], [words(10, n) for n in range(3)]
    memory = 7 * sum(pool.size for pool in decoder._engine.pools.values())
    scheduler = decoder._scheduler(memory=memory)
    replies = answered(scheduler, *(request(prompt, 250) for prompt in prompts))
    assert [reply.tokens for reply in replies] == [alone(decoder, x, 250) for x in prompts]
    assert 0 < scheduler.counts.pauses < 5


def test_the_context_is_what_the_budget_holds(models):
    decoder = models("full")[0]
    (pool,) = decoder._engine.pools.values()
    scheduler = decoder._scheduler(memory=2 * pool.size + 1)
    (reply,) = answered(scheduler, request(words(100, 0), None))
    assert (scheduler.context, len(reply.tokens), reply.stop_reason) == (128, 28, "context")
    with pytest.raises(ContextError, match="129 tokens are more than the context of 128"):
        scheduler.prepare(request(words(129, 0)))
    for options, message in [
        ({"memory": 2 * pool.size, "context": 129}, "129 tokens does not fit .* which hold 128"),
        ({"context": 1201}, "more than the model's 1,200"),
    ]:
        with pytest.raises(KernweaveError, match=message):
            decoder._scheduler(**options)


@pytest.mark.parametrize("kind", KINDS)
def test_conversations_outlive_a_restart_on_disk(models, kind, tmp_path, caplog):
    decoder, history = models(kind)[0], [*words(30, 0), END, *words(100, 1), END]
    caplog.clear()  # transformers may have warned while it built the model.
    scheduler = decoder._scheduler(disk=tmp_path)
    answered(scheduler, request([*history[:31], 1, 2]))
    answered(scheduler, request([*history, 1, 2], 150))
    assert not list(tmp_path.glob("*/*"))
    shutil.rmtree(tmp_path)  # Users may clear the folder at any time.
    scheduler.close()
    (path,) = tmp_path.glob("*/*")  # The earlier turn is not stored beside the later one.
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    def reused():
        scheduler, prompt = decoder._scheduler(disk=tmp_path), [*history, 9, *words(20, 2)]
        (reply,) = answered(scheduler, request(prompt))
        assert reply.tokens == alone(decoder, prompt)
        return reply.reused

    assert reused() == len(history) and not caplog.text
    whole = path.read_bytes()
    for damaged in (whole[:-9], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]):
        caplog.clear()
        path.write_bytes(damaged)
        assert reused() == 0 and path.name in caplog.text


def test_a_file_that_several_prompts_need_is_read_once(models, tmp_path, monkeypatch):
    decoder, common, read, paths = models("full")[0], words(200, 0), DiskCache._read, []
    answered(scheduler := decoder._scheduler(disk=tmp_path), request(common))
    scheduler.close()
    monkeypatch.setattr(DiskCache, "_read", lambda *x: paths.append(x[1]) or read(*x))
    requests = [request([*common, END, n]) for n in range(5)]
    replies = answered(decoder._scheduler(disk=tmp_path), *requests)
    assert len(paths) == 1 and all(reply.reused >= 200 for reply in replies)


def test_a_file_that_cannot_be_written_costs_only_a_warning(models, tmp_path, caplog):
    decoder = models("full")[0]
    answered(scheduler := decoder._scheduler(disk=tmp_path), request(words(50, 0)))
    scheduler.close()
    (path,) = tmp_path.glob("*/*")
    path.unlink()
    answered(scheduler := decoder._scheduler(disk=tmp_path), request(words(50, 0)))
    path.mkdir()
    scheduler.close()
    assert "cannot write it" in caplog.text and list(tmp_path.glob("*/*")) == [path]


def test_the_disk_holds_the_latest_conversations_that_fit_and_spares_other_files(models, tmp_path):
    decoder, prompts = models("full")[0], [[n, *words(99, n)] for n in range(4)]
    scheduler = decoder._scheduler(disk=tmp_path)
    answered(scheduler, request(prompts[0]))
    scheduler.close()
    (path,) = tmp_path.glob("*/*")
    (note := path.with_name("notes.kws")).write_text("mine")
    scheduler = decoder._scheduler(disk=tmp_path, disk_bytes=int(2.5 * path.stat().st_size))
    for prompt in prompts[1:]:
        answered(scheduler, request(prompt))
    scheduler.close()
    assert note.read_text() == "mine" and len(list(tmp_path.glob("*/*"))) == 3
    replies = answered(decoder._scheduler(disk=tmp_path), *map(request, prompts))
    assert [reply.reused for reply in replies] == [0, 0, 99, 99]
    assert (
        answered(models("hybrid")[0]._scheduler(disk=tmp_path), request(prompts[3]))[0].reused == 0
    )
    with pytest.raises(KernweaveError, match="notes.kws: cannot keep a cache there"):
        decoder._scheduler(disk=note)


def test_the_disks_limit_holds_during_a_write_and_after_it_is_lowered(
    models, tmp_path, monkeypatch
):
    decoder, write, counts = models("full")[0], disk_cache.write_cache_snapshot, []

    def counted(*arguments):
        write(*arguments)
        counts.append(len(list(tmp_path.glob("*/*"))))

    def stored(numbers, **options):
        scheduler = decoder._scheduler(disk=tmp_path, **options)
        answered(scheduler, *(request([n, *words(99, n)]) for n in numbers))
        scheduler.close()
        return list(tmp_path.glob("*/*"))

    monkeypatch.setattr(disk_cache, "write_cache_snapshot", counted)
    limit = int(2.5 * stored(range(3))[0].stat().st_size)
    assert len(stored([], disk_bytes=limit)) == len(stored([3, 4], disk_bytes=limit)) == 2
    assert counts == [1, 2, 3, 2, 2]


def test_a_request_that_fails_harms_no_other(models, monkeypatch):
    decoder, execute = models("hybrid")[0], CpuModel._execute
    want = alone(decoder, words(5, 0))

    def short_of_memory(self, addresses, sizing, trace):
        if sizing.symbols["tokens"] > 20:
            raise MemoryError
        return execute(self, addresses, sizing, trace)

    monkeypatch.setattr(CpuModel, "_execute", short_of_memory)
    scheduler = decoder._scheduler()
    requests = [request(words(5, 0)), request(words(50, 1)), request([1], reader=lambda *_: 1 / 0)]
    good, large, faulty = replies = [scheduler.prepare(x) for x in requests]
    errors = {x.reply: x.error for x in scheduler.updates_of(replies) if x.is_last}
    assert errors[good] is None and good.tokens == want
    assert "not enough memory" in str(errors[large]) and type(errors[faulty]) is ZeroDivisionError


@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_log_probabilities_are_the_reference_models(models, kind):
    (decoder, reference), prompt = models(kind), words(150, 0)
    scheduler = decoder._scheduler()
    answered(scheduler, request(prompt))  # A cached prompt has no logits.
    reply = scheduler.prepare(request(prompt, top_logprobs=3, scores_prompt=True))
    scores = [score for update in scheduler.updates_of([reply]) for score in update.scores]
    logits = reference_logits(reference, tokens := prompt + reply.tokens)[:-1]
    want = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    assert [score.token for score in scores] == tokens[1:]
    for score, row in zip(scores, want, strict=True):
        got = [score.logprob, *(x for _, x in score.top), *(row[n] for n, _ in score.top)]
        np.testing.assert_allclose(
            got, [row[score.token], *list(np.sort(row)[:-4:-1]) * 2], atol=2e-4
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_that_runs_alone_checks_guesses(models, kind, monkeypatch):
    decoder, prompt = models(kind)[0], words(280, 0)
    want = prompt + alone(decoder, prompt, 60)

    def two_right(self, most, left):
        ahead = want[len(self._text) :][: min(most, 4)]
        return [(token + (n >= 2)) % 64 for n, token in enumerate(ahead)]

    monkeypatch.setattr(policy.Speculation, "guesses", two_right)
    (reply,) = answered(decoder._scheduler(), request(prompt, 60))
    assert prompt + reply.tokens == want and reply.report["accepted_guesses"] > 35


def test_neither_guesses_nor_scores_take_states_beyond_the_budget(models, monkeypatch):
    decoder, prompt = models("hybrid")[0], words(40, 0)
    budget = decoder._scheduler()._roster.budget
    memory = budget.of_sequence(64) + 5 * budget.of_mark(64)
    monkeypatch.setattr(policy.Speculation, "guesses", lambda self, most, left: [1] * min(most, 7))
    step, sizes = Engine.step, []

    def measured(*arguments):
        (held,), _ = results = step(*arguments)
        sizes.append(bytes_of(held.blocks()))
        return results

    monkeypatch.setattr(Engine, "step", measured)
    scored = request(prompt, 9, top_logprobs=0, scores_prompt=True)
    (reply,) = answered(decoder._scheduler(memory=memory), scored)
    assert max(sizes) <= memory and reply.tokens == alone(decoder, prompt, 9)
