"""A stand-in for ONNX Runtime's `InferenceSession`."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kernweave.onnxruntime_api import errors, feeds
from kernweave.onnxruntime_api.describing import ModelMetadata, NodeArg
from kernweave.onnxruntime_api.errors import failure
from kernweave.onnxruntime_api.options import RunOptions, SessionOptions, check_run_options
from kernweave.onnxruntime_api.providers import PROVIDER, check_providers
from kernweave.onnxruntime_api.recipes import Variant
from kernweave.onnxruntime_api.values import OrtValue, invalid, unwrapped
from kernweave.onnxruntime_api.variants import Variants, open_variants
from kernweave.runtime.base import RuntimeModel
from kernweave.runtime.buffers import FeedsWithBuffers
from kernweave.runtime.interrupts import Stopped, stop_condition
from kernweave.runtime.sizing import remember
from kernweave.support.errors import KernweaveError

if TYPE_CHECKING:
    from kernweave.onnxruntime_api.binding import IOBinding


def _run_with_options(model: RuntimeModel, inputs: Mapping[str, Any], options: Any) -> Any:
    if type(options) is not RunOptions:
        check_run_options(options)
    token = stop_condition.set(options)
    try:
        if not options.terminate:
            return model.run(inputs)
    except Stopped:
        pass
    finally:
        stop_condition.reset(token)
    raise failure(errors.Fail, "the run has ended because its options have `terminate` set")


class _BoundCall:
    """The call that a binding stands for, as long as nothing is bound anew."""

    is_repeated = False
    repeat: Callable[[], dict[str, np.ndarray]] | None = None

    def __init__(self, model: RuntimeModel, inputs: FeedsWithBuffers) -> None:
        self.model, self.inputs = model, inputs


class InferenceSession:
    """Compiles an ONNX model for this CPU, and runs it as ONNX Runtime's class of this name does.

    Args:
        path_or_bytes: An ONNX model or an artifact: a path, `hf://owner/repo/file`, bytes or an
            `onnx.ModelProto`.
        sess_options: A `SessionOptions`, either Kernweave's or ONNX Runtime's.
        providers: The model runs on the CPU whatever this lists. Any provider that is not for
            the CPU gives a warning, and so does a malformed list.
        provider_options: Ignored.
        **kwargs: Ignored, except that `disabled_optimizers` applies to the file that
            `optimized_model_filepath` names, and that `enable_fallback=False` makes a malformed
            list of providers an error.

    Raises:
        KernweaveError: The model cannot be read, is malformed or needs something that Kernweave
            lacks, or an option cannot be honoured.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        try:
            check_providers(providers, provider_options, stacklevel=2)
        except KernweaveError as error:
            if not int(kwargs.get("enable_fallback", 1)):
                raise
            warnings.warn(f"{error}; the model runs on the CPU", stacklevel=2)
        options = SessionOptions() if sess_options is None else sess_options
        start = time.monotonic_ns()
        self._set_up(open_variants(path_or_bytes, options), options, path_or_bytes)
        if options.optimized_model_filepath:
            from kernweave.onnxruntime_api.saving import optimise_saved

            optimise_saved(options, kwargs.get("disabled_optimizers") or ())
        if options.enable_profiling:
            from kernweave.onnxruntime_api.profiling import Profile

            self._profile: Profile | None = Profile(options.profile_file_prefix, start)
            self._profile_start = self._profile.start_ns

    def _set_up(self, variants: Variants, options: Any, given: Any) -> None:
        self._variants, self._description = variants, variants.description
        self._input_count = len(self._description.input_names)
        self._scalars = self._description.scalars
        # For the outputs that a call has named and its scalars' shapes: the model that served it,
        # and the names. Those are left out if they are just the model's own, in its order.
        self._routes: dict[tuple[Any, ...], tuple[RuntimeModel, Sequence[str]]] = {}
        self._profile, self._profile_start = None, 0
        # Other packages read these, although they are private in ONNX Runtime.
        self._model_path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        self._model_bytes = given if isinstance(given, bytes) else None
        self._sess_options, self._providers = options, [PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {PROVIDER: {}}

    def __getstate__(self) -> dict[str, Any]:
        """The pickle has the attributes that a subclass has added, but no profile."""
        derived = ("_description", "_routes", "_profile", "_profile_start", "_model_bytes")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_variants" in state:
            self._set_up(state["_variants"], state["_sess_options"], None)
            vars(self).update(state)
        else:
            self._set_up(Variants.of_first_release(state), state["_options"], None)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Run the model.

        Args:
            output_names: The outputs to compute. `None` means all of them, in the model's order.
                The first call for a subset that saves work compiles the model once more.
            input_feed: Maps each input's name to its array, list or `OrtValue`. It may also
                override initializers, which compiles the model once more.
            run_options: A `RunOptions`, either Kernweave's or ONNX Runtime's.

        Returns:
            A list of the outputs, in the order of `output_names`.

        Raises:
            KernweaveError: A name is unknown, the inputs do not fit the model, or the run options
                have `terminate` set.
        """
        # The usual call is written out here, since a small model takes only a few microseconds.
        key: Any
        key = refused = None
        try:
            outputs: tuple[Any, ...] = () if output_names is None else tuple(output_names)
            for name in self._scalars:
                outputs += (input_feed[name].shape,)
            model, names = self._routes[key := outputs]
            is_usual = len(input_feed) == self._input_count and not self._profile
        except (LookupError, TypeError, AttributeError):
            is_usual = False
        if is_usual:
            try:
                if run_options is None:
                    results = model.run(input_feed)
                else:
                    results = _run_with_options(model, input_feed, run_options)
                return list(map(results.__getitem__, names) if names else results.values())
            except KernweaveError as error:
                refused = error
        names = self._checked_names(output_names)
        inputs = feeds.adapted(self._description, input_feed)
        if refused and feeds.are_as_given(self._description, inputs, input_feed):
            raise feeds.refusal(self._description, inputs, refused)
        model = self._model_for(names, inputs)
        results = self._call(model, inputs, run_options)
        if key is not None and self._description.overridable.isdisjoint(inputs):
            are_own = names == list(results) == [x.name for x in model.outputs]
            if all(inputs[name] is input_feed[name] for name in self._scalars):
                remember(self._routes, key, (model, () if are_own else names))
        return [results[name] for name in names]

    def _checked_names(self, output_names: Sequence[str] | None) -> list[str]:
        every = self._description.output_names
        if isinstance(output_names, str):
            message = f"output_names must be a list of names, such as [{output_names!r}]"
            raise failure(errors.InvalidArgument, message, TypeError)
        names = [] if output_names is None else list(output_names)
        if names != every and (unknown := [x for x in names if x not in every]):
            message = f"unknown output {unknown[0]!r}; the model has {every}"
            raise failure(errors.InvalidArgument, message)
        return names or every

    def _model_for(self, names: Sequence[str], inputs: dict[str, Any]) -> RuntimeModel:
        """Returns the model for a call, and reshapes any of the `inputs` that need it."""
        variants = self._variants
        fed = self._description.overridable.intersection(inputs)
        outputs = variants.outputs_to_compute(names)
        # ONNX Runtime takes any shape for a scalar, and that shape may show in the results.
        shapes = {x: shape for x in self._scalars if (shape := feeds.shape_of(inputs[x]))}
        if shapes:
            axes = ((x, tuple(1 if n == 1 else None for n in shape)) for x, shape in shapes.items())
            if model := variants.get(Variant(outputs, fed, tuple(axes))):
                return model
            inputs |= {x: np.reshape(inputs[x], ()) for x in shapes if np.size(inputs[x]) == 1}
        return variants.get(Variant(outputs, fed)) or variants.with_inputs(fed)

    def _call(self, model: RuntimeModel, inputs: dict[str, Any], options: Any) -> dict[str, Any]:
        profile = self._profile
        start = time.monotonic_ns() if profile else 0
        try:
            results = (
                model.run(inputs) if options is None else _run_with_options(model, inputs, options)
            )
        except KernweaveError as error:
            raise feeds.refusal(self._description, inputs, error) from None
        if profile:
            profile.add_run(model, dict(inputs), start)
        return results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[OrtValue]:
        """Run the model as `run` does, and return each output as an `OrtValue`."""
        inputs = {name: unwrapped(x) for name, x in input_dict_ort_values.items()}
        return list(map(OrtValue, InferenceSession.run(self, output_names, inputs, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Start `run` on another thread, which then calls `callback(outputs, user_data, error)`.

        `error` is `""` after a success. After a failure it is the message, and `outputs` is empty.
        """
        from kernweave.onnxruntime_api.background import run_in_background

        feeds.check_present(self._description, input_feed)
        names, inputs = output_names and output_names[:], dict(input_feed)
        run_in_background(
            lambda: InferenceSession.run(self, names, inputs, run_options),
            lambda results, error: callback(results, user_data, error),
        )

    def io_binding(self) -> IOBinding:
        """Return an empty binding for `run_with_iobinding`."""
        from kernweave.onnxruntime_api.binding import IOBinding

        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Compute the bound outputs from the bound inputs.

        Kernels write straight into an output's memory, unless it overlaps other bound memory.

        Raises:
            KernweaveError: As for `run`, or an output is bound with another type or shape than it
                has.
        """
        if getattr(iobinding, "_description", None) is not self._description:
            message = "the binding must come from this session's io_binding()"
            raise failure(errors.InvalidArgument, message, ValueError)
        prepared = iobinding._prepared
        if prepared and prepared.repeat and run_options is None and not self._profile:
            try:
                return iobinding._receive(prepared.repeat())
            except (KernweaveError, MemoryError):
                pass  # The usual way has the right error, or another build that takes the call.
        try:
            call = prepared or self._prepare(iobinding)
            results = self._call(call.model, call.inputs, run_options)
            if prepared and not prepared.is_repeated:  # Many programs bind anew for every run.
                prepared.is_repeated, prepared.repeat = True, call.model.repeater(call.inputs)
        except KernweaveError as error:
            raise errors.translated(error, RuntimeError) from None
        iobinding._receive(results)

    def _prepare(self, binding: IOBinding) -> _BoundCall:
        if not binding._outputs:
            raise invalid("no output is bound")
        names = self._checked_names(list(binding._outputs))
        inputs = FeedsWithBuffers(feeds.adapted(self._description, binding._inputs))
        inputs.buffers = binding._buffers()
        prepared = _BoundCall(self._model_for(names, inputs), inputs)
        if feeds.are_as_given(self._description, inputs, binding._inputs):  # None is a stale copy.
            binding._prepared = prepared
        return prepared

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Return an `OrtValue` of zeros. The device has to be `"cpu"`."""
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type)

    def end_profiling(self) -> str:
        """Write the profile and return its file's name, or return `""` if none is being made."""
        profile, self._profile = self._profile, None
        if not profile:
            return ""
        profile.end()
        return profile.name

    def get_profiling_start_time_ns(self) -> int:
        """Return the time at which the profile began, or 0 if there has been none."""
        return self._profile_start

    def get_inputs(self) -> list[NodeArg]:
        """Describe the model's inputs, without those that have an initializer."""
        return [self._description.fed[name] for name in self._description.input_names]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Describe the initializers that `run` can override, which are those listed as inputs."""
        description = self._description
        return [x for name, x in description.fed.items() if name in description.overridable]

    def get_outputs(self) -> list[NodeArg]:
        """Describe the model's outputs, with the shapes that ONNX's shape inference finds."""
        return self._description.outputs.copy()

    def get_modelmeta(self) -> ModelMetadata:
        """Return the model's metadata. An artifact has that of the file that it came from."""
        return self._description.metadata

    # Other packages read these too.
    _inputs_meta, _outputs_meta = property(get_inputs), property(get_outputs)
    _model_meta = property(get_modelmeta)

    def get_session_options(self) -> Any:
        """Return the options that the session was made with."""
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Return `["CPUExecutionProvider"]`, whichever providers were asked for."""
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return the options of the session's one provider, which are empty."""
        return self._provider_options

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Check the providers as the constructor does. The model stays on the CPU."""
        check_providers(providers, provider_options, stacklevel=2)

    def get_input_memory_infos(self) -> list[Any]:
        """Return an `OrtMemoryInfo` for each input, which names the CPU's memory."""
        from kernweave.onnxruntime_api.devices import OrtMemoryInfo

        return [OrtMemoryInfo() for _ in self._description.input_names]

    def get_output_memory_infos(self) -> list[Any]:
        """Return an `OrtMemoryInfo` for each output, which names the CPU's memory."""
        from kernweave.onnxruntime_api.devices import OrtMemoryInfo

        return [OrtMemoryInfo() for _ in self._description.output_names]

    def get_input_epdevices(self) -> list[Any]:
        """Return an `OrtEpDevice` for each input, which names the CPU."""
        from kernweave.onnxruntime_api.devices import OrtEpDevice

        return [OrtEpDevice() for _ in self._description.input_names]

    def get_provider_graph_assignment_info(self) -> list[Any]:
        """Return one `OrtEpAssignedSubgraph`, which gives every node to the CPU's provider."""
        from kernweave.onnxruntime_api.devices import OrtEpAssignedNode, OrtEpAssignedSubgraph

        graph = self._description.outline.graph
        nodes = [OrtEpAssignedNode(x.name, x.op_type, x.domain) for x in graph.node]
        return [OrtEpAssignedSubgraph(PROVIDER, nodes)]

    def get_tuning_results(self) -> list[Any]:
        """Return an empty list, as ONNX Runtime does for the CPU."""
        return []

    def _nothing_to_set(self, *arguments: Any, **options: Any) -> None:
        """Do nothing, since this concerns only providers other than the CPU's."""

    disable_fallback = enable_fallback = _nothing_to_set
    set_ep_dynamic_options = set_tuning_results = release_captured_graph = _nothing_to_set


Session = InferenceSession  # its base class in ONNX Runtime
