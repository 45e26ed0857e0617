"""An op's record is all that the compiler needs to know about it, apart from its generator."""

import numpy as np
import pytest

from kernweave.driver.options import CompileOptions
from kernweave.driver.pipeline import compile_graph
from kernweave.ir.builder import Builder
from kernweave.ir.graph import FLOAT32
from kernweave.ir.interpreter import interpret
from kernweave.ir.op import Kind
from kernweave.ir.registry import OPS
from kernweave.kernels.registry import GENERATORS


def test_the_structured_ops_are_exactly_those_with_a_generator():
    assert {op.name for op in OPS.values() if op.kind is Kind.STRUCTURED} == set(GENERATORS)
