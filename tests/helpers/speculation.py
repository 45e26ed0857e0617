"""Replies whose speculation is timed by a clock that only counts steps."""

from types import SimpleNamespace

import numpy as np

from kernweave.generation.speculation.policy import Policy
from kernweave.runtime.cpu import CpuModel

PROMPT = np.random.default_rng(0).integers(0, 64, 37).tolist()
SAMPLINGS = [{}, {"temperature": 0.3, "seed": 7}, {"temperature": 0.3, "seed": 1, "top_p": 0.9}]
_execute = CpuModel._execute


def replied(decoder, prompt=PROMPT, **options):
    reply = decoder.generate(prompt, **{"max_tokens": 100} | options)
    reply.read()
    return reply


def count_steps(decoder, monkeypatch):
    """Returns lists of the tokens in each step, of the decoder's `own` model and of any `other`.

    The decoder gets a new policy, to which a step of another model is a tenth as long as its own.
    """
    steps = SimpleNamespace(own=[], other=[], now=0)

    def counted(model, addresses, sizing, trace):
        tokens, is_own = sizing.symbols["tokens"], model is decoder._engine.model
        (steps.own if is_own else steps.other).append(tokens)
        steps.now += (1 + 0.05 * tokens) * (1 if is_own else 0.1)
        return _execute(model, addresses, sizing, trace)

    monkeypatch.setattr(CpuModel, "_execute", counted)
    monkeypatch.setattr(decoder, "_policy", Policy(lambda: steps.now))
    return steps
