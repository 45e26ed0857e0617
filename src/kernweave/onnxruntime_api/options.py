"""The options of a session and of a run, and what they change in the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from kernweave.onnxruntime_api import errors, process
from kernweave.onnxruntime_api.enums import ExecutionMode, ExecutionOrder, GraphOptimizationLevel
from kernweave.onnxruntime_api.errors import failure
from kernweave.onnxruntime_api.options_reading import config_entry, is_onnxruntimes
from kernweave.onnxruntime_api.providers import check_providers
from kernweave.onnxruntime_api.refused import refuse, refuse_adapters
from kernweave.onnxruntime_api.values import invalid
from kernweave.runtime.interrupts import check_stop_conditions
from kernweave.support.errors import InputError, UnsupportedError, whole_number

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# The other entries that change what a model computes, each with the one value that Kernweave runs.
_FIXED_ENTRIES = {"session.gqa_value_layout": "BNSH", "session.compile_only": "0"}


def _hidden() -> Any:
    """Returns a dataclass field for a dict that stays out of the constructor, repr and `==`."""
    return field(default_factory=dict, init=False, repr=False, compare=False)


@dataclass
class SessionOptions:
    """The options of an `InferenceSession`, as in ONNX Runtime's class of this name.

    Where ONNX Runtime takes an `OrtValue`, this class also takes a NumPy array. Values are copied
    when the session is made. The class has all of ONNX Runtime's attributes, with its defaults.
    `enable_profiling`, `profile_file_prefix`, `optimized_model_filepath` and
    `use_per_session_threads` take effect. The others change no result and are ignored.

    Args:
        intra_op_num_threads: How many threads share a call. 0 or less means the number of physical
            cores that this process may use. It can also be set as an attribute.
    """

    intra_op_num_threads: int = 0
    _initializers: dict[str, Any] = _hidden()
    _external_initializers: dict[str, Any] = _hidden()
    _data_files: dict[str, np.ndarray] = _hidden()
    _entries: dict[str, str] = _hidden()
    _named_sizes: dict[str, int] = _hidden()
    _denoted_sizes: dict[str, int] = _hidden()

    # These are no fields, so that they stay out of the constructor.
    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    enable_profiling = use_deterministic_compute = _has_providers = _is_cancelled = False
    execution_mode, execution_order = ExecutionMode.ORT_SEQUENTIAL, ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads, log_severity_level, log_verbosity_level = 0, -1, 0
    logid, optimized_model_filepath, profile_file_prefix = "", "", "onnxruntime_profile_"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle lacks some of the fields."""
        vars(self).update(vars(SessionOptions()) | state)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """Fix the inputs' open size of this name, so that the model is compiled for that value."""
        self._named_sizes[name] = whole_number(f"the size {name!r}", value)

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        """Fix the inputs' axes that have this denotation, such as `DATA_BATCH`, in any case."""
        self._denoted_sizes[denotation.lower()] = whole_number(f"the size {denotation!r}", value)

    def add_initializer(self, name: str, value: Any) -> None:
        """Replace the model's weight of this name, if it has one.

        The value must have that weight's type and shape.

        Raises:
            KernweaveError: An initializer of this name has already been added.
        """
        if name in self._initializers:
            raise InputError(f"the initializer {name!r} has already been added")
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Give a value for each named weight that the model keeps as external data."""
        if len(names) != len(values):
            raise InputError(f"{len(names)} initializers are named, for {len(values)} values")
        self._external_initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Give the content of the model's external data files, which are then not opened.

        Args:
            names: Each file's name, as the model refers to it.
            buffers: Each file's content.
            lengths: Each file's length in bytes.
        """
        if not len(names) == len(buffers) == len(lengths):
            raise InputError("each data file needs one name, one buffer and one length")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._data_files[name] = np.frombuffer(buffer, np.uint8)[:length]

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set one of ONNX Runtime's config entries.

        `session.model_external_initializers_file_folder_path` names the folder of the external
        data. A session refuses `session.gqa_value_layout=BNHS` and `session.compile_only=1`, and
        ignores all other entries.
        """
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Return a config entry's value, or raise `KernweaveError` if it has not been set."""
        if key not in self._entries:
            raise invalid(f"the options have no entry {key!r}")
        return self._entries[key]

    def register_custom_ops_library(self, path: str) -> NoReturn:
        """Always raises `KernweaveError`: Kernweave cannot run custom operator libraries."""
        refuse(f"register_custom_ops_library, and cannot run the ops of {path}")

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        """Ask for a provider. Any that is not for the CPU gives a warning."""
        check_providers([name], [options], stacklevel=2)
        self._has_providers = True

    def add_provider_for_devices(self, devices: Sequence[Any], options: Mapping[str, str]) -> None:
        """Ask for the provider of some of `get_ep_devices()`, as `add_provider` does."""
        for device in devices:
            self.add_provider(device.ep_name, options)

    def set_provider_selection_policy(self, policy: Any) -> None:
        """Say how to choose among devices. Every policy leads to the CPU."""
        self._has_providers = True

    set_provider_selection_policy_delegate = set_provider_selection_policy

    def has_providers(self) -> bool:
        """Return whether a provider or a policy has been given."""
        return self._has_providers

    def set_load_cancellation_flag(self, value: bool) -> None:
        """Make sessions that start with these options fail, or let them load again."""
        self._is_cancelled = value


class RunOptions:
    """The options of a run, as in ONNX Runtime's class. Only `terminate` takes effect."""

    log_severity_level, log_verbosity_level, logid = -1, 0, ""
    only_execute_path_to_fetches = False

    def __init__(self) -> None:
        self._terminate, self._entries = False, dict[str, str]()

    @property
    def terminate(self) -> bool:
        """While this is set, runs with these options fail. Any thread may set it during a run."""
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate = bool(value)
        check_stop_conditions()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Set one of ONNX Runtime's config entries. All are ignored."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """Return a config entry's value, or raise `KernweaveError` if it has not been set."""
        if key not in self._entries:
            raise invalid(f"the options have no entry {key!r}")
        return self._entries[key]

    def add_active_adapter(self, adapter: Any) -> NoReturn:
        """Always raises `KernweaveError`: Kernweave cannot read ONNX Runtime's LoRA adapters."""
        refuse_adapters()


def check_run_options(options: Any) -> None:
    """Refuses run options of the wrong type, and ONNX Runtime's if they have an active adapter."""
    if isinstance(options, RunOptions):
        return
    if not is_onnxruntimes(options) or not hasattr(options, "terminate"):
        message = f"run_options must be a RunOptions, not {type(options).__name__}"
        raise failure(errors.InvalidArgument, message, TypeError)
    from kernweave.onnxruntime_api.options_probe import has_adapter

    if not options.terminate and has_adapter(options) and not options.terminate:
        refuse_adapters()


def check_options(options: Any) -> None:
    """Refuses options of the wrong type, and entries that Kernweave cannot honour."""
    if not isinstance(options, SessionOptions) and not is_onnxruntimes(options):
        message = f"sess_options must be a SessionOptions, not {type(options).__name__}"
        raise failure(errors.InvalidArgument, message, TypeError)
    if getattr(options, "_is_cancelled", False):
        raise failure(errors.ModelLoadCanceled, "the options have the load cancellation flag set")
    for key, supported in _FIXED_ENTRIES.items():
        if (value := config_entry(options, key)) not in ("", supported):
            raise UnsupportedError(f"Kernweave does not support the session option {key}={value}")


def check_fit_artifact(options: Any, label: str) -> None:
    """Refuses the options that need the model's graph, which an artifact lacks."""
    if options.optimized_model_filepath:
        raise UnsupportedError(f"{label} is already compiled, so there is no ONNX model to save")
    if isinstance(options, SessionOptions) and may_replace_weights(options):
        raise UnsupportedError(f"{label} is already compiled, so its weights cannot be replaced")


def threads(options: Any) -> int | None:
    is_own = getattr(options, "use_per_session_threads", True)
    count = options.intra_op_num_threads if is_own else process.shared_threads
    return None if isinstance(count, int) and count <= 0 else count or None


def fixed_sizes(options: Any) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the overrides by name and by denotation. ONNX Runtime's options hide theirs."""
    if not isinstance(options, SessionOptions):
        return {}, {}
    return options._named_sizes.copy(), options._denoted_sizes.copy()


def data_folder(options: Any) -> Path | None:
    """Returns the folder of the model's external data, if the options name one."""
    folder = config_entry(options, _DATA_FOLDER)
    return Path(folder) if folder else None


def may_replace_weights(options: Any) -> bool:
    """ONNX Runtime's own options do not tell whether they hold any."""
    return not isinstance(options, SessionOptions) or bool(
        options._initializers or options._external_initializers or options._data_files
    )
