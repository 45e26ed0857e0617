"""Runs the CPU code of artifact format 1, which neither checks sizes nor describes its faults."""

from __future__ import annotations

import struct

from kernweave.contract.abi import Frame
from kernweave.runtime.cpu import CpuModel
from kernweave.runtime.single_call import FormulaSizing
from kernweave.runtime.sizing import Sizing
from kernweave.support.errors import InputError

# int64 kw_workspace(frame): the bytes that a call with these sizes needs.
_WORKSPACE = "kw_workspace"


class FirstFormatModel(FormulaSizing, CpuModel):
    sizing_export = _WORKSPACE

    def _workspace_bytes(self, symbols: dict[str, int], frame: tuple[int, ...]) -> int:
        return self._code.function(_WORKSPACE, 1)(struct.pack(f"{len(frame)}q", *frame))

    def _error(self, status: int, frame: list[int], sizing: Sizing) -> InputError:
        """The status is one more than the number of the step in which an index check failed."""
        return self._index_error(status - 1, frame[Frame.CHECK], frame[Frame.INDEX], sizing)
