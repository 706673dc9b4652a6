"""Finding a Vulkan device, and whether it can run a module."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from emitters.gpu.target import THREADS
from fusion.devices.launcher import LaunchError, check_limits

_VERSION_1_2, _VERSION_1_3 = 1 << 22 | 2 << 12, 1 << 22 | 3 << 12
_PREFERENCE = (2, 1, 3, 4, 0)  # discrete, integrated, virtual, CPU, other
_SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_LLVMPIPE = 13
_LLVMPIPE_ITERATIONS = 65535  # a thread's loops end in silence after this many iterations in all

# What each SPIR-V capability needs of a device.
_FEATURES = {
    "Float64": "shaderFloat64",
    "Int64": "shaderInt64",
    "Int16": "shaderInt16",
    "Int8": "shaderInt8",
    "GroupNonUniformShuffle": "computeFullSubgroups",
    "Int64Atomics": "shaderBufferInt64Atomics",
    "StorageBuffer16BitAccess": "storageBuffer16BitAccess",
    "StorageBuffer8BitAccess": "storageBuffer8BitAccess",
    "PhysicalStorageBufferAddresses": "bufferDeviceAddress",
}
_FLOAT_CONTROLS = {
    "SignedZeroInfNanPreserve": "shaderSignedZeroInfNanPreserve",
    "RoundingModeRTE": "shaderRoundingModeRTE",
}


@cache
def bindings() -> Any:
    try:
        return importlib.import_module("vulkan")
    except ImportError:
        raise LaunchError("the vulkan package is missing: install hlo-fusion[vulkan]") from None
    except OSError:
        raise LaunchError("there is no Vulkan driver: the loader, libvulkan, was not found") from None


@contextmanager
def reported() -> Iterator[None]:
    vk = bindings()
    try:
        yield
    except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory):
        raise LaunchError("out of device memory") from None
    except vk.VkErrorIncompatibleDriver:
        raise LaunchError("there is no Vulkan driver") from None
    except (vk.VkError, vk.VkException) as error:
        raise LaunchError(f"Vulkan failed with {type(error).__name__}") from None


class Adapter:
    """A physical device with Vulkan 1.2. The structures are kept, since their fields are views into them."""

    def __init__(self, physical: Any) -> None:
        vk, self.physical = bindings(), physical
        self.version = vk.vkGetPhysicalDeviceProperties(physical).apiVersion
        offered = {each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(physical, None)}
        self.extensions = [_SIZE_CONTROL] if self.version < _VERSION_1_3 and _SIZE_CONTROL in offered else []
        self._has_sizes = has_sizes = self.version >= _VERSION_1_3 or bool(self.extensions)
        self._sizes = vk.VkPhysicalDeviceSubgroupSizeControlProperties()
        self.since_1_2 = vk.VkPhysicalDeviceVulkan12Properties(pNext=self._sizes if has_sizes else None)
        self.since_1_1 = vk.VkPhysicalDeviceVulkan11Properties(pNext=self.since_1_2)
        self._properties = vk.VkPhysicalDeviceProperties2(pNext=self.since_1_1)
        vk.vkGetPhysicalDeviceProperties2(physical, self._properties)
        self._size_features = vk.VkPhysicalDeviceSubgroupSizeControlFeatures()
        self._features_1_2 = vk.VkPhysicalDeviceVulkan12Features(pNext=self._size_features if has_sizes else None)
        self._features_1_1 = vk.VkPhysicalDeviceVulkan11Features(pNext=self._features_1_2)
        self._features = vk.VkPhysicalDeviceFeatures2(pNext=self._features_1_1)
        vk.vkGetPhysicalDeviceFeatures2(physical, self._features)
        self.name = vk.ffi.string(self._properties.properties.deviceName).decode()
        self.limits = self._properties.properties.limits
        self.memory = vk.vkGetPhysicalDeviceMemoryProperties(physical)
        stages = self._sizes.requiredSubgroupSizeStages
        self.chooses_subgroups = self.has("subgroupSizeControl") and bool(stages & vk.VK_SHADER_STAGE_COMPUTE_BIT)

    def subgroup_for(self, wanted: int) -> int:
        """The size of the subgroups that code for shuffles of `wanted` threads runs in."""
        if not self.chooses_subgroups:
            return self.since_1_1.subgroupSize
        least = max(self._sizes.minSubgroupSize, -(-THREADS // self._sizes.maxComputeWorkgroupSubgroups))
        return min(max(wanted, least), self._sizes.maxSubgroupSize)

    def has(self, feature: str) -> bool:
        owners = (self._features.features, self._features_1_1, self._features_1_2, self._size_features)
        return any(getattr(owner, feature, False) for owner in owners)

    def enabled_features(self) -> tuple[Any, ...]:
        """A chain, from its head on, of the features that kernels may need and that the device has."""
        vk = bindings()
        base, sizes = vk.VkPhysicalDeviceFeatures(), vk.VkPhysicalDeviceSubgroupSizeControlFeatures()
        newest = vk.VkPhysicalDeviceVulkan12Features(pNext=sizes if self._has_sizes else None)
        newer = vk.VkPhysicalDeviceVulkan11Features(pNext=newest)
        for feature in filter(self.has, (*_FEATURES.values(), "subgroupSizeControl")):
            setattr(next(owner for owner in (base, newer, newest, sizes) if hasattr(owner, feature)), feature, True)
        return vk.VkPhysicalDeviceFeatures2(pNext=newer, features=base), newer, newest, sizes

    def check(self, description: dict[str, Any]) -> None:
        needed, limits, subgroup = description["capabilities"], self.limits, self.subgroup_for(description["subgroup"])
        missing = [feature for name, feature in _FEATURES.items() if name in needed and not self.has(feature)]
        widths = (32, 64) if "Float64" in needed else (32,)
        controls = [f"{word}Float{bits}" for name, word in _FLOAT_CONTROLS.items() if name in needed for bits in widths]
        missing += [control for control in controls if not getattr(self.since_1_2, control)]
        if "GroupNonUniformShuffle" in needed:
            if not self.since_1_1.subgroupSupportedOperations & bindings().VK_SUBGROUP_FEATURE_SHUFFLE_BIT:
                missing.append("subgroup shuffles")
            if subgroup < description["subgroup"]:
                missing.append(f"subgroups of {description['subgroup']} threads")
        if missing:
            raise LaunchError(f"{self.name} lacks {', '.join(missing)}")
        threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
        for kernel in description["kernels"]:
            check_limits(kernel, threads, limits.maxComputeWorkGroupCount, limits.maxComputeSharedMemorySize)
            if kernel["shuffles"] and kernel["threads"] % subgroup:
                raise LaunchError(
                    f"the {kernel['threads']} threads of {kernel['symbol']} do not fill the subgroups of {self.name}: "
                    f"compile with arch=subgroup{subgroup}"
                )
            if self.since_1_2.driverID == _LLVMPIPE and kernel["iterations"] >= _LLVMPIPE_ITERATIONS:
                raise LaunchError(
                    f"a thread of {kernel['symbol']} makes up to {kernel['iterations']:,} loop iterations, "
                    f"and {self.name} allows {_LLVMPIPE_ITERATIONS:,}"
                )

    def compute_family(self) -> int:
        vk = bindings()
        for number, family in enumerate(vk.vkGetPhysicalDeviceQueueFamilyProperties(self.physical)):
            if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT:
                return number
        raise LaunchError(f"{self.name} has no compute queue")

    def memory_type(self, allowed: int, flags: int) -> tuple[int, int]:
        """The first allowed type with `flags`, and the size of its heap."""
        for number in range(self.memory.memoryTypeCount):
            kind = self.memory.memoryTypes[number]
            if allowed >> number & 1 and kind.propertyFlags & flags == flags:
                return number, self.memory.memoryHeaps[kind.heapIndex].size
        raise LaunchError(f"{self.name} has no suitable memory")


@cache
def find_adapter() -> Adapter:
    """A real GPU if there is one. The instance lives as long as the process."""
    vk = bindings()
    with reported():
        application = vk.VkApplicationInfo(pApplicationName="hlo-fusion", apiVersion=_VERSION_1_3)
        instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
        try:
            found = [
                (device, vk.vkGetPhysicalDeviceProperties(device)) for device in vk.vkEnumeratePhysicalDevices(instance)
            ]
        except vk.VkErrorInitializationFailed:  # the drivers that are installed found no hardware
            found = []
        found = [(device, properties) for device, properties in found if properties.apiVersion >= _VERSION_1_2]
        if not found:
            raise LaunchError("there is no device with Vulkan 1.2")
        return Adapter(min(found, key=lambda each: _PREFERENCE.index(each[1].deviceType))[0])
