"""One module on a Vulkan device. Commands are recorded until the host needs a result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np

from fusion.devices.launcher import LaunchError
from fusion.devices.vulkan_adapter import bindings, find_adapter, reported

_ADDRESSED_BUFFER, _ADDRESSED_MEMORY = 0x20000, 2  # flags of Vulkan 1.2 that the bindings do not name
_FULL_SUBGROUPS = 2  # VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
_STAGING_BYTES = 8 << 20
_TABLE_ENTRIES = 8192  # addresses that the launches of one submission may take in all


class _Allocation(NamedTuple):
    buffer: Any
    memory: Any
    address: int
    size: int


class Vulkan:
    """A `launcher.Device`. Each launch finds its arguments in a table in host-visible memory."""

    def __init__(self, description: dict[str, Any], binary: bytes) -> None:
        self.vk, self.adapter, self._kernels = bindings(), find_adapter(), description["kernels"]
        self.adapter.check(description)
        self._allocations: dict[int, _Allocation] = {}
        self._recording, self._entries, self._owned = False, 0, ExitStack()
        try:
            with reported():
                self._open()
                self._pipelines = self._compile(binary, description["subgroup"]) if self._kernels else []
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        vk, family, features = self.vk, self.adapter.compute_family(), self.adapter.enabled_features()
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, queueCount=1, pQueuePriorities=[1.0])
        wanted = vk.VkDeviceCreateInfo(
            pNext=features[0], pQueueCreateInfos=[queue], ppEnabledExtensionNames=self.adapter.extensions or None
        )
        self._device = vk.vkCreateDevice(self.adapter.physical, wanted, None)
        self._owned.callback(vk.vkDestroyDevice, self._device, None)
        self._queue = vk.vkGetDeviceQueue(self._device, family, 0)
        resettable = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        wanted = vk.VkCommandPoolCreateInfo(flags=resettable, queueFamilyIndex=family)
        pool = self._own(vk.vkCreateCommandPool(self._device, wanted, None), vk.vkDestroyCommandPool)
        wanted = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        self._buffers = vk.vkAllocateCommandBuffers(self._device, wanted)
        self._commands = self._buffers[0]
        self._staging, self._staged = self._mapped(_STAGING_BYTES)
        self._table, table = self._mapped(8 * _TABLE_ENTRIES)
        self._addresses = table.view(np.uint64)

    def _compile(self, binary: bytes, subgroup: int) -> list[Any]:
        vk, compute = self.vk, self.vk.VK_SHADER_STAGE_COMPUTE_BIT
        wanted = vk.VkShaderModuleCreateInfo(codeSize=len(binary), pCode=binary)
        shader = self._own(vk.vkCreateShaderModule(self._device, wanted, None), vk.vkDestroyShaderModule)
        pushed = vk.VkPushConstantRange(stageFlags=compute, offset=0, size=8)
        wanted = vk.VkPipelineLayoutCreateInfo(pushConstantRangeCount=1, pPushConstantRanges=[pushed])
        self._layout = self._own(vk.vkCreatePipelineLayout(self._device, wanted, None), vk.vkDestroyPipelineLayout)
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=self.adapter.subgroup_for(subgroup)
        )
        full = {"flags": _FULL_SUBGROUPS, "pNext": size if self.adapter.chooses_subgroups else None}
        pipelines = []
        for kernel in self._kernels:
            subgroups = full if kernel["shuffles"] else {}
            stage = vk.VkPipelineShaderStageCreateInfo(
                stage=compute, module=shader, pName=kernel["symbol"], **subgroups
            )
            wanted = vk.VkComputePipelineCreateInfo(stage=stage, layout=self._layout)
            made = vk.vkCreateComputePipelines(self._device, vk.VK_NULL_HANDLE, 1, [wanted], None)
            pipelines.append(self._own(made[0], vk.vkDestroyPipeline))
        return pipelines

    def _own(self, handle: Any, destroy: Callable[..., None]) -> Any:
        self._owned.callback(destroy, self._device, handle, None)
        return handle

    # Memory

    def allocate(self, size: int) -> int:
        with reported():
            return self._allocate(size, self.vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT).address

    def _mapped(self, size: int) -> tuple[_Allocation, np.ndarray]:
        vk = self.vk
        made = self._allocate(size, vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT)
        return made, np.frombuffer(vk.vkMapMemory(self._device, made.memory, 0, size, 0), np.uint8)

    def _allocate(self, size: int, flags: int) -> _Allocation:
        vk, device = self.vk, self._device
        if size > (most := self.adapter.since_1_1.maxMemoryAllocationSize):
            raise LaunchError(f"out of device memory for {size:,} bytes: one allocation holds at most {most:,}")
        usage = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        usage |= vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | _ADDRESSED_BUFFER
        with ExitStack() as undo:
            buffer = vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(size=size, usage=usage), None)
            undo.callback(vk.vkDestroyBuffer, device, buffer, None)
            needs = vk.vkGetBufferMemoryRequirements(device, buffer)
            kind, heap = self.adapter.memory_type(needs.memoryTypeBits, flags)
            if size > heap:
                raise LaunchError(f"out of device memory for {size:,} bytes: the device has {heap:,}")
            addressed = vk.VkMemoryAllocateFlagsInfo(flags=_ADDRESSED_MEMORY)
            wanted = vk.VkMemoryAllocateInfo(pNext=addressed, allocationSize=needs.size, memoryTypeIndex=kind)
            memory = vk.vkAllocateMemory(device, wanted, None)
            undo.callback(vk.vkFreeMemory, device, memory, None)
            vk.vkBindBufferMemory(device, buffer, memory, 0)
            asked = vk.VkBufferDeviceAddressInfo(buffer=buffer)
            address = vk.lib.vkGetBufferDeviceAddress(device, vk.ffi.addressof(asked))
            undo.pop_all()
        self._allocations[address] = _Allocation(buffer, memory, address, size)
        return self._allocations[address]

    def free(self, address: int) -> None:
        self.wait()
        self._release(self._allocations.pop(address))

    def _release(self, allocation: _Allocation) -> None:
        self.vk.vkDestroyBuffer(self._device, allocation.buffer, None)
        self.vk.vkFreeMemory(self._device, allocation.memory, None)

    def upload(self, address: int, data: np.ndarray) -> None:
        flat = data.reshape(-1).view(np.uint8)
        for start in range(0, flat.size, _STAGING_BYTES):
            part = flat[start : start + _STAGING_BYTES]
            self._staged[: part.size] = part
            self.copy(address + start, self._staging.address, part.size)
            self.wait()

    def download(self, data: np.ndarray, address: int) -> None:
        flat = data.reshape(-1).view(np.uint8)
        for start in range(0, flat.size, _STAGING_BYTES):
            part = flat[start : start + _STAGING_BYTES]
            self.copy(self._staging.address, address + start, part.size)
            self.wait()
            part[:] = self._staged[: part.size]

    # Commands

    def copy(self, target: int, source: int, size: int) -> None:
        to, origin = (
            next(each for each in self._allocations.values() if 0 <= address - each.address < each.size)
            for address in (target, source)
        )
        region = self.vk.VkBufferCopy(srcOffset=source - origin.address, dstOffset=target - to.address, size=size)
        self.vk.vkCmdCopyBuffer(self._record(), origin.buffer, to.buffer, 1, [region])
        self._barrier()

    def launch(self, kernel: int, addresses: Sequence[int]) -> None:
        vk = self.vk
        if self._entries + len(addresses) > _TABLE_ENTRIES:
            self.wait()
        first, self._entries = self._entries, self._entries + len(addresses)
        self._addresses[first : self._entries] = addresses
        commands, table = self._record(), vk.ffi.new("uint64_t*", self._table.address + 8 * first)
        vk.vkCmdBindPipeline(commands, vk.VK_PIPELINE_BIND_POINT_COMPUTE, self._pipelines[kernel])
        vk.vkCmdPushConstants(commands, self._layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, 8, table)
        vk.vkCmdDispatch(commands, *self._kernels[kernel]["grid"], 1)
        self._barrier()

    def _record(self) -> Any:
        if not self._recording:
            with reported():
                self.vk.vkBeginCommandBuffer(self._commands, self.vk.VkCommandBufferBeginInfo())
            self._recording = True
        return self._commands

    def _barrier(self) -> None:
        vk = self.vk
        after = vk.VK_ACCESS_MEMORY_READ_BIT | vk.VK_ACCESS_MEMORY_WRITE_BIT | vk.VK_ACCESS_HOST_READ_BIT
        barrier = vk.VkMemoryBarrier(srcAccessMask=vk.VK_ACCESS_MEMORY_WRITE_BIT, dstAccessMask=after)
        stages = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        later = stages | vk.VK_PIPELINE_STAGE_HOST_BIT
        vk.vkCmdPipelineBarrier(self._commands, stages, later, 0, 1, [barrier], 0, None, 0, None)

    def wait(self) -> None:
        if self._recording:
            vk, self._recording, self._entries = self.vk, False, 0
            with reported():
                vk.vkEndCommandBuffer(self._commands)
                work = vk.VkSubmitInfo(commandBufferCount=1, pCommandBuffers=[self._commands])
                vk.vkQueueSubmit(self._queue, 1, [work], vk.VK_NULL_HANDLE)
                vk.vkQueueWaitIdle(self._queue)

    def close(self) -> None:
        with suppress(LaunchError):
            self.wait()
        while self._allocations:
            self._release(self._allocations.popitem()[1])
        self._owned.close()
