"""Lists the kernels of a matmul or a convolution, of the kind that suits its sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from kernweave.contract.symbolic import product
from kernweave.fusion.groups import Group
from kernweave.kernels.cpu.denormals import flush_denormals
from kernweave.kernels.cpu.engine.choice import by_rows, engine_for
from kernweave.kernels.cpu.engine.splitting import parts_in
from kernweave.kernels.cpu.product.blocked import TaskGenerator
from kernweave.kernels.cpu.product.blocking import Blocking, Task
from kernweave.kernels.cpu.product.in_place import InPlace, most_rows_in_place
from kernweave.kernels.cpu.product.narrow import NarrowBlocking, NarrowTaskGenerator, is_narrow
from kernweave.kernels.cpu.product.on_engine import (
    EngineBlocking,
    EngineTaskGenerator,
    row_packing_kernel,
)
from kernweave.kernels.cpu.product.outliers import Parts, RestView, splitting_kernel
from kernweave.kernels.cpu.product.panels import Panels
from kernweave.kernels.cpu.product.shallow import ShallowTaskGenerator, is_shallow
from kernweave.kernels.cpu.product.views import ProductView, RoutedView, view_of
from kernweave.kernels.emitter import Context, Emitter, Kernel
from kernweave.machine.micro_kernels import MatrixKernel

_B = TypeVar("_B", bound=Blocking)
_NewView = Callable[[], ProductView]  # Each kernel needs a view with an emitter of its own.


def _kernels(
    new_view: _NewView, blocking: _B, generator: Callable[[_B, Task], TaskGenerator]
) -> list[Kernel]:
    """Returns the product's kernel, after one that packs its right operand if that pays."""
    e, view, packing = blocking.e, blocking.view, []
    if blocking.panel_tensor is not None:
        packing.append(Panels(new_view(), blocking.width, blocking.panel_tensor).packing_kernel())
    task = blocking.start_task()
    if view.kernel.word_bytes == 4:  # Whoever computes in float64 wants every bit.
        flush_denormals(e)
    view.prepare()
    generator(blocking, task).generate()
    return [*packing, e.finish(view.node.op, blocking.task_count, 2 * view.dot * blocking.work)]


def _on_vectors(new_view: _NewView, width: int | None) -> list[Kernel]:
    view = new_view()
    if width is None and is_narrow(view):
        return _kernels(new_view, NarrowBlocking(view), NarrowTaskGenerator)
    blocking = Blocking(view, width)
    return _kernels(
        new_view, blocking, ShallowTaskGenerator if is_shallow(blocking) else TaskGenerator
    )


def _on_engine(new_view: _NewView, engine: MatrixKernel) -> list[Kernel]:
    blocking = EngineBlocking(new_view(), engine)
    tensor = blocking.row_tensor() if blocking.packs_rows_first else None
    packing = [row_packing_kernel(EngineBlocking(new_view(), engine), tensor)] if tensor else []
    return packing + _kernels(new_view, blocking, partial(EngineTaskGenerator, tensor=tensor))


def _with_outliers(group: Group, context: Context, view: ProductView) -> list[Kernel]:
    parts = Parts.of(view)

    def new_view() -> RestView:
        return RestView(Emitter(group, context), view.node, parts)

    return [splitting_kernel(new_view()), *_on_vectors(new_view, None)]


def _blocked(new_view: _NewView, view: ProductView) -> list[Kernel]:
    context = view.e.context
    is_routed = isinstance(view, RoutedView)  # Each of its matrices has few rows.
    engine = None if is_routed else engine_for(context, view.left.dtype, view.depth, view.columns)
    if engine is None:
        return _on_vectors(new_view, None)
    rows, stored = product(view.rows), view.packing(engine.columns)
    # Weights are held once, so vectors take the engine's panels wherever it may read them too.
    is_shared = view.right.static and (context.target.shares_weights or not isinstance(rows, int))
    on_vectors = partial(_on_vectors, new_view, engine.columns if is_shared else None)
    fewest = engine.fewest_rows(parts_in(stored if view.right.static else stored.widened))
    return by_rows(rows, fewest, partial(_on_engine, new_view, engine), on_vectors)


def generate_product(group: Group, context: Context) -> list[Kernel]:
    assert group.anchor is not None
    if group.anchor.dtype.itemsize == 8:  # A register and a cache hold half as many numbers.
        target = context.target
        halved = replace(target, lanes=target.lanes // 2, l2_bytes=target.l2_bytes // 2)
        context = replace(context, target=halved)

    def new_view() -> ProductView:
        return view_of(Emitter(group, context))

    view = new_view()
    if view.node.attrs.get("outliers"):
        return _with_outliers(group, context, view)
    blocked = partial(_blocked, new_view, view)
    if most := most_rows_in_place(view):
        in_place = InPlace(new_view(), most)
        return by_rows(product(view.rows), most + 1, blocked, lambda: [in_place.kernel()])
    return blocked()
