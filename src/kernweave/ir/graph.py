"""Nodes and graphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from kernweave.contract.edges import EdgeData
from kernweave.contract.layouts import Layout
from kernweave.contract.signature import Port, Requirement, Signature, ValueSymbol
from kernweave.contract.symbolic import Dim, Shape, product
from kernweave.ir.origin import Origin, joined_labels

DType: TypeAlias = np.dtype[Any]
BOOL, INT64, FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int64", "f2", "f4", "f8"))
COMPLEX64 = np.dtype("c8")

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Weight:
    """A large constant. It is read only when needed, so that a model is never held whole."""

    load: Callable[[], np.ndarray]
    digest: bytes | None = None  # of the values that `load` is sure to give, if that is known
    # Gives a run of rows, which are counted across all axes but the last.
    read_rows: Callable[[slice], np.ndarray] | None = None
    # Weights with equal identities are one constant, and so are stored once.
    identity: Hashable = field(default_factory=object)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weight) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)


@dataclass(eq=False, slots=True)
class Node:
    """One operation and the single tensor that it yields."""

    op: str
    inputs: tuple[Node, ...]
    attrs: dict[str, Any]
    dtype: DType
    shape: Shape
    origins: tuple[Origin, ...]  # several if a pass has merged nodes of the model
    static: bool  # whether it is a constant expression, which is computed while compiling
    serial: int = field(default_factory=lambda: next(_serials))  # rises in order of making
    _size: Dim | None = field(default=None, init=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        if self._size is None:
            self._size = product(self.shape)
        return self._size

    @property
    def where(self) -> str:
        """Names the node's origins, for an error message. It is empty if there are none."""
        return joined_labels(self.origins)

    def __repr__(self) -> str:
        return f"{self.op}:{self.dtype}{list(self.shape)}"


def origins_of(nodes: Iterable[Node]) -> tuple[Origin, ...]:
    """Returns the nodes' origins in order, each once."""
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


def labels_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    """Returns the labels of the nodes' origins, which manifests and reports call sources."""
    return tuple(origin.label for origin in origins_of(nodes))


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Returns the roots and all that they depend on, producers first.

    The search does not go on to the inputs of a node for which `stop` is true.
    """
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            fresh = set(node.inputs) - seen
            seen |= fresh
            pending += fresh
    return sorted(seen, key=attrgetter("serial"))


@dataclass(frozen=True)
class Measured:
    """A size that is known only once part of the graph has run.

    Its value is element `position` of the node's tensor. With `of_shape` it is instead the length
    of that axis, for a tensor that comes from outside the graph or out of a branch or loop.
    """

    name: str
    node: Node
    position: int
    of_shape: bool
    is_signed: bool


@dataclass(eq=False)
class Graph:
    """A model as the compiler holds it.

    Its nodes are exactly those that the outputs and updates depend on, so it never has dead code.
    """

    inputs: dict[str, Node]
    outputs: dict[str, Node]
    requirements: tuple[Requirement, ...] = ()
    value_symbols: tuple[ValueSymbol, ...] = ()
    # The new values that a call writes into these inputs. An input node is always the old value.
    updates: dict[str, Node] = field(default_factory=dict)
    updates_alone: bool = False  # whether a call is refused if they overlap any other input
    placeholders: frozenset[str] = frozenset()  # outputs that are all zeros, and take no memory
    # The nodes that the model declares in a narrow float, though they compute in float32.
    narrow_origins: dict[Origin, DType] = field(default_factory=dict)
    measured: dict[str, Measured] = field(default_factory=dict)
    layout: Layout | None = None  # of the outputs, unless all are plain tensors
    input_layout: Layout | None = None
    edges: EdgeData | None = None  # for the ports that hold strings or maps
    # Only a language model has it. It makes the inputs with which a new sequence reads some tokens.
    first_step: Callable[[Graph, np.ndarray], dict[str, np.ndarray]] | None = None

    @property
    def results(self) -> list[Node]:
        """The nodes that a call has to compute: the real outputs, then the updates."""
        real = [node for name, node in self.outputs.items() if name not in self.placeholders]
        return [*real, *self.updates.values()]

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors([*self.outputs.values(), *self.updates.values()])

    @cached_property
    def users(self) -> dict[Node, list[Node | None]]:
        """The readers of each node, once for each use. None stands for a use as a result."""
        users: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.inputs:
                users[operand].append(node)
        for node in self.results:
            users[node].append(None)
        return users

    @property
    def signature(self) -> Signature:
        def ports(nodes: dict[str, Node]) -> tuple[Port, ...]:
            return tuple(Port(name, node.dtype, node.shape) for name, node in nodes.items())

        return Signature(
            ports(self.inputs),
            ports(self.outputs),
            self.requirements,
            self.value_symbols,
            tuple(self.updates),
            tuple(sorted(self.placeholders)),
            self.updates_alone,
        )
