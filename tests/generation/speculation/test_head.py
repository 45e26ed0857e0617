"""Multi-token heads. The oracle is a transformers model of one layer, given the head's input."""

import copy
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import kernweave
from kernweave.generation.reply import Request
from kernweave.generation.speculation import head as head_module
from tests.helpers.language_models import (
    COMMON,
    EXPERTS,
    QSA,
    assert_logits,
    edit_config,
    saved_from_config,
)
from tests.helpers.speculation import PROMPT, count_steps, replied

SYMBOLS = 16  # the tokens that the synthetic language uses


class Reference(torch.nn.Module):
    """A model and its head, in PyTorch."""

    def __init__(self, folder, **config):
        super().__init__()
        config |= {"num_hidden_layers": 1}
        self.folder, self.whole = folder, saved_from_config(folder, config)
        self.layer = copy.deepcopy(self.whole.model)
        width, self.streams = config["hidden_size"], config.get("hc_count")
        shapes = {"fc_embedding": (width, width), "fc_hidden": (width, width)}
        shapes = shapes if self.streams else {"fc": (width, 2 * width)}
        shapes["pre_fc_norm_embedding"] = (width,)
        shapes["pre_fc_norm_hidden"] = (width * (self.streams or 1),)
        torch.manual_seed(0)
        for parameter in self.layer.parameters():
            parameter.data.normal_(0, 0.2)
        self.own = torch.nn.ParameterDict({n: 0.1 * torch.randn(x) for n, x in shapes.items()})

    def _run(self, model, tokens, replacement=None):
        """Returns the logits, and the hidden state that a head takes."""
        layer, results = model.layers[0], []

        def replace(_, arguments):
            return (replacement.reshape(arguments[0].shape), *arguments[1:])

        with layer.register_forward_hook(lambda *call: results.append(call[-1])):
            with layer.register_forward_pre_hook(
                lambda *x: None if replacement is None else replace(*x)
            ):
                normed = model(tokens, use_cache=False).last_hidden_state
        return self.whole.lm_head(normed), results[0].flatten(2) if self.streams else normed

    def trunk(self, tokens):
        return self._run(self.whole.model, tokens)

    def head(self, tokens, before):
        embedded, before = (
            torch.rms_norm(x, x.shape[-1:], 1 + self.own[f"pre_fc_norm_{name}"], 1e-6)
            for name, x in (
                ("embedding", self.whole.model.embed_tokens(tokens)),
                ("hidden", before),
            )
        )
        if not self.streams:
            return self._run(
                self.layer, tokens, torch.cat([embedded, before], 2) @ self.own["fc"].T
            )
        merged = before.unflatten(2, (self.streams, -1)) @ self.own["fc_hidden"].T
        merged = merged + (embedded @ self.own["fc_embedding"].T)[:, :, None]
        return self._run(self.layer, tokens, merged)

    def save(self):
        self.whole.save_pretrained(self.folder)
        head = {f"mtp.{name}": x for name, x in self.layer.state_dict().items()}
        head |= {f"mtp.{name}.weight": x.data for name, x in self.own.items()}
        del head["mtp.embed_tokens.weight"]
        path = self.folder / "model.safetensors"
        save_file(load_file(path) | head, path)
        return self.folder


def sentence(first, second, length):
    """Each token follows from the two before it, and no pair comes again within 255 tokens."""
    tokens = [first, second]
    while len(tokens) < length:
        tokens.append(tokens[-1] ^ (tokens[-2] ^ 0b10011 * (tokens[-2] & 1)) >> 1)
    return tokens


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model and its head, trained together on the synthetic language, and our decoder."""
    options = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128}
    options |= {"model_type": "qwen3_5_text", "head_dim": 16, "layer_types": ["full_attention"]}
    model = Reference(tmp_path_factory.mktemp("trained"), **COMMON | options)
    texts = torch.tensor([sentence(*divmod(n, SYMBOLS), 32) for n in range(1, SYMBOLS**2)])
    steps, threads = 250, torch.get_num_threads()
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=steps)
    torch.set_num_threads(1)
    for _ in range(steps):
        tokens = texts[torch.randint(len(texts), (8,))]
        logits, hidden = model.trunk(tokens[:, :-3])
        second, hidden = model.head(tokens[:, 1:-2], hidden)
        third, _ = model.head(tokens[:, 2:-1], hidden)
        wanted = torch.cat([tokens[:, 2:-2], tokens[:, 2:-1], tokens[:, 3:]], 1)
        logits = torch.cat([logits[:, 1:], second, third], 1)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    torch.set_num_threads(threads)
    return model, kernweave.Decoder(model.save(), threads=1)


@pytest.fixture(scope="module")
def with_streams(tmp_path_factory):
    options = {
        "model_type": "qwen4_exp_text",
        "layer_types": ["indexed_attention"],
        "indexer_budget": 64,
    }
    model = Reference(tmp_path_factory.mktemp("streams"), **QSA | EXPERTS | options)
    return model, kernweave.Decoder(model.save(), threads=1, chunk=16)


class Recorder:
    """Stands in for the sampler. It keeps the logits, and chooses 1, 2, 3..."""

    def __init__(self):
        self.logits = []

    def foresee(self, logits, ahead):
        self.logits.append(logits)
        return ahead + 1, 1.0


@pytest.mark.parametrize("which", ["trained", "with_streams"])
@torch.no_grad()
def test_the_heads_logits_are_the_references_after_any_change_of_the_sequence(which, request):
    with torch.enable_grad():
        model, decoder = request.getfixturevalue(which)
    state = decoder.start()
    for text in (
        PROMPT[:30],
        PROMPT[:30],
        PROMPT,
        [*PROMPT[:9], 3, 4],
        [*PROMPT[:9], 3, 5],
        [7, 8],
    ):
        state._prefill(text[:-1])
        recorder = Recorder()
        list(zip(range(3), state._drafter.guesses(text, recorder), strict=False))
        tokens, before = torch.tensor([text[1:]]), model.trunk(torch.tensor([text[:-1]]))[1]
        for ahead in range(3):
            logits, hidden = model.head(tokens, before)
            assert_logits(recorder.logits[ahead], logits[0, -1].numpy(), 5e-4)
            tokens = torch.cat([tokens, torch.tensor([[ahead + 1]])], 1)
            before = torch.cat([before, hidden[:, -1:]], 1)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "seed": 3}], ids=str)
def test_a_trained_head_saves_steps_where_lookup_cannot(trained, sampling, monkeypatch):
    decoder, text = trained[1], sentence(1, 2, 28)
    options = {"prompt": text[:4], "max_tokens": 24} | sampling
    want = replied(decoder, speculate=False, **options).tokens
    assert want[:12] == text[4:16]
    steps = count_steps(decoder, monkeypatch)
    reply = replied(decoder, **options)
    assert reply.tokens == want and len(steps.own) <= 9
    assert reply.report["accepted_guesses"] >= 0.6 * reply.report["guessed_tokens"]
    monkeypatch.setattr(decoder, "_head", None)
    assert replied(decoder, **options).report["accepted_guesses"] == 0


def test_the_head_guesses_for_the_reply_that_outlasts_its_batch(trained, monkeypatch):
    decoder, texts = trained[1], [sentence(1, 2, 28), sentence(5, 6, 28)]
    count_steps(decoder, monkeypatch)
    scheduler = decoder._scheduler()
    requests = [Request(texts[0][:7], max_tokens=3), Request(texts[1][:4], max_tokens=24)]
    _, longer = replies = [scheduler.prepare(request) for request in requests]
    assert not any(update.error for update in scheduler.updates_of(replies))
    assert longer.tokens == replied(decoder, texts[1][:4], max_tokens=24, speculate=False).tokens
    assert longer.report["accepted_guesses"] >= 12


def test_the_head_works_without_the_older_hidden_states(trained, monkeypatch, tmp_path):
    decoder, text = trained[1], sentence(5, 6, 40)
    count_steps(decoder, monkeypatch)
    monkeypatch.setattr(head_module, "_KEPT", 10)
    state = decoder.start()
    state.feed(text[:20])
    state.save(tmp_path / "snapshot")
    for start, length in ((decoder.start(tmp_path / "snapshot"), 20), (state, 22), (state, 8)):
        reply = replied(decoder, text[:length], max_tokens=18, state=start)
        assert (
            reply.tokens == replied(decoder, text[:length], max_tokens=18, speculate=False).tokens
        )
        assert reply.report["accepted_guesses"] >= 8


def test_the_head_maps_the_models_own_tables(trained):
    own, heads = (
        [(link.key, link.size) for link in engine.model.artifact.outside]
        for engine in (trained[1]._engine, trained[1]._head)
    )
    assert own == heads and [size for _, size in own] == [256 * 64 * 4] * 2


def test_a_head_that_does_not_fit_is_left_out_with_a_warning(trained, tmp_path, caplog):
    path = shutil.copytree(trained[0].folder, tmp_path / "model") / "model.safetensors"
    save_file(load_file(path) | {"mtp.fc.weight": torch.zeros(3, 3)}, path)
    with caplog.at_level(logging.WARNING, "kernweave"):
        decoder = kernweave.Decoder(path.parent, threads=1)
    assert "head is not used" in caplog.text and "'mtp.fc.weight' has the shape" in caplog.text
    assert replied(decoder, [1, 2, 11], max_tokens=9).tokens == sentence(1, 2, 12)[3:]


def test_the_head_goes_on_past_longropes_switch(trained, tmp_path, monkeypatch):
    folder = shutil.copytree(trained[0].folder, tmp_path / "model")
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 2, "long_factor": [1.001] * 2}
    rope |= {"factor": 1.0, "original_max_position_embeddings": 12}
    edit_config(folder, rope_parameters=trained[0].whole.config.rope_parameters | rope)
    decoder, text = kernweave.Decoder(folder, threads=1), sentence(1, 2, 28)
    count_steps(decoder, monkeypatch)
    reply = replied(decoder, text[:4], max_tokens=24)
    assert reply.tokens == text[4:] and reply.report["accepted_guesses"] > 12
