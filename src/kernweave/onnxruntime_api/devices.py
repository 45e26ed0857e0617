"""Devices and kinds of memory. Kernweave's sessions have only the CPU's."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from kernweave.onnxruntime_api import enums, errors, process
from kernweave.onnxruntime_api.errors import failure
from kernweave.onnxruntime_api.providers import PROVIDER, check_device


@dataclass(frozen=True)
class OrtDevice:
    """The CPU, as a device."""

    _number: int = 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        check_device(ort_device_name)
        return OrtDevice(device_id)

    def device_id(self) -> int:
        return self._number

    def device_type(self) -> int:
        return int(enums.OrtMemoryInfoDeviceType.CPU)

    def device_vendor_id(self) -> int:
        return int(enums.OrtDeviceVendorId.NONE)

    def device_mem_type(self) -> enums.OrtDeviceMemoryType:
        return enums.OrtDeviceMemoryType.DEFAULT


@dataclass(frozen=True)
class OrtMemoryInfo:
    """Names a kind of memory."""

    name: str = "Cpu"
    allocator_type: enums.OrtAllocatorType = enums.OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    device_id: int = 0
    mem_type: enums.OrtMemType = enums.OrtMemType.DEFAULT
    device_mem_type: enums.OrtDeviceMemoryType = enums.OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0

    @staticmethod
    def create_v2(
        name: str,
        device_type: enums.OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        memory_type: enums.OrtDeviceMemoryType,
        alignment: int,
        allocator_type: enums.OrtAllocatorType,
    ) -> OrtMemoryInfo:
        check_device(device_type.name)
        default = enums.OrtMemType.DEFAULT
        return OrtMemoryInfo(name, allocator_type, device_id, default, memory_type, vendor_id)


class OrtArenaCfg:
    """The settings of ONNX Runtime's allocator, as a dict or in order. They change nothing here."""

    max_mem = 0
    arena_extend_strategy = initial_chunk_size_bytes = max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = max_power_of_two_extend_bytes = -1

    def __init__(self, *settings: Any) -> None:
        in_order = "max_mem arena_extend_strategy initial_chunk_size_bytes max_dead_bytes_per_chunk"
        given = settings[0] if len(settings) == 1 else zip(in_order.split(), settings, strict=True)
        for name, value in dict(given).items():
            if not hasattr(self, name):
                message = f"{name!r} is not a setting of an arena"
                raise failure(errors.InvalidArgument, message, RuntimeError)
            setattr(self, name, value)


@dataclass(frozen=True)
class OrtHardwareDevice:
    """The CPU, as hardware."""

    type: enums.OrtHardwareDeviceType = enums.OrtHardwareDeviceType.CPU
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    """The CPU together with its provider."""

    ep_name: str = PROVIDER
    ep_vendor: str = "Kernweave"
    ep_metadata: dict[str, str] = field(default_factory=lambda: {"version": process.version})
    ep_options: dict[str, str] = field(default_factory=dict)
    device: OrtHardwareDevice = field(default_factory=OrtHardwareDevice)

    def memory_info(self, memory_type: enums.OrtDeviceMemoryType) -> OrtMemoryInfo:
        return OrtMemoryInfo(device_mem_type=memory_type)


@dataclass(frozen=True)
class OrtEpAssignedNode:
    name: str
    op_type: str
    domain: str


@dataclass(frozen=True)
class OrtEpAssignedSubgraph:
    """The nodes that one provider runs."""

    ep_name: str
    _nodes: list[OrtEpAssignedNode]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return self._nodes


def get_ep_devices() -> list[OrtEpDevice]:
    return [OrtEpDevice()]
