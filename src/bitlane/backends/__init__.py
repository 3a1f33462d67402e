"""Devices, each a list of kernels."""

from bitlane.backends.device import Device
from bitlane.backends.kernel import Kernel, Refusal
from bitlane.backends.registry import open_device

__all__ = ["Device", "Kernel", "Refusal", "open_device"]
