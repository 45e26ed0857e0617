"""Lets a large model do without its general build until that is needed.

Few programs ever make a call in which an open size of 1 broadcasts, and that build takes a third
of a compile. A model that lacks it keeps a private copy of its files. It is compiled again, in
full, for such a call or to be saved or pickled.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from kernweave.frontends.sources import Content, Source
from kernweave.runtime.base import RuntimeModel

DEFERRED = "general_deferred"  # marks the manifest of an entry that lacks the build
FIRST_BUILD = "the general build may be deferred"  # sets the keys of such entries apart
_MOST_COPIED = 1 << 30  # bytes


def is_worth_copying(contents: Iterable[Content]) -> bool:
    """Whether to defer. A larger model's copy takes longer than the build, and crowds the cache."""
    return sum(x.size for x in contents if not isinstance(x, bytes)) <= _MOST_COPIED


def completable(
    model: RuntimeModel, source: Source, compile_whole: Callable[[], RuntimeModel]
) -> RuntimeModel:
    """Returns the model, which from now on can get any build that its compile has deferred."""
    if not model.compiles_at_calls and model.artifact.manifest.get(DEFERRED):
        from kernweave.runtime.copies import keep_copy

        keep_copy(source.opened_files())
        model.completed = completed = cache(compile_whole)

        def general() -> RuntimeModel:
            whole = completed()
            return whole.general() if whole.general else whole

        model.general = general
    return model
