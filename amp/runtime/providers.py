"""Execution providers: those built into the installed onnxruntime, and plugins, which are libraries."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from amp.errors import InputError, unknown

CPU = "CPUExecutionProvider"
_PLUGIN_MODULES = "onnxruntime_ep_"
_LIBRARY_SUFFIXES = {".so", ".dll", ".dylib"}
_ON_CUDA = {"CUDAExecutionProvider", "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"}


class NotStarted(RuntimeError):
    """onnxruntime gives the reason in its log alone."""


def find_provider(name: str) -> str:
    """The full name of a provider, from "cuda" or "CUDAExecutionProvider"; or the path of a plugin's library."""
    import onnxruntime

    if _is_library(name):
        if not Path(name).is_file():
            raise InputError(f"--provider {name}: no such file")
        return str(Path(name).absolute())
    installed = {_short(provider): provider for provider in onnxruntime.get_available_providers()}
    if _short(name) not in installed:
        installed |= {_short(provider): provider for provider in _installed_plugins()}
    if _short(name) in installed:
        return str(installed[_short(name)])
    known = [_short(provider) for provider in onnxruntime.get_all_providers()]
    if _short(name) in known:
        raise InputError(
            f"provider {name!r} is not in the installed onnxruntime, which has {', '.join(installed)}; "
            "see docs/running.md for installing another build or a plugin"
        )
    raise unknown("provider", name, [*known, *installed])


def create_session(content: bytes, options: Any, provider: str, provider_options: Mapping[str, str]) -> Any:
    """A session on this provider, and never silently on another. It loads native code, so only workers call it."""
    import onnxruntime

    if provider in _ON_CUDA:
        onnxruntime.preload_dlls()  # CUDA and cuDNN, where pip installed them
    if library := _plugin_library(provider):
        devices = _devices_of(library, provider)
        provider, built_in = devices[0].ep_name, None
        options.add_provider_for_devices(devices[:1], dict(provider_options))
    else:
        built_in = [(provider, dict(provider_options))]
        if provider == "WebGpuExecutionProvider":  # it reads its options from here alone
            for key, value in provider_options.items():
                options.add_session_config_entry(f"ep.{provider.lower()}.{key}", value)
    session = onnxruntime.InferenceSession(content, options, providers=built_in, enable_fallback=False)
    if session.get_providers()[0] != provider:
        raise NotStarted("the provider did not start, and onnxruntime would have used the CPU instead")
    return session


def _short(provider: str) -> str:
    name = provider.lower().replace("_", "").replace("-", "").removesuffix("executionprovider")
    return name.replace("directml", "dml").replace("nvtensorrtrtx", "tensorrtrtx")


def _is_library(provider: str) -> bool:
    return not _LIBRARY_SUFFIXES.isdisjoint(Path(provider).suffixes)


@cache
def _plugin_library(provider: str) -> str | None:
    """Cached, since onnxruntime lists a plugin among its own providers once it is registered."""
    import onnxruntime

    if _is_library(provider):
        return provider
    return None if provider in onnxruntime.get_available_providers() else _installed_plugins().get(provider)


def _installed_plugins() -> dict[str, str]:
    """The library of each provider that a pip package holds."""
    libraries = {}
    for module in pkgutil.iter_modules():
        if module.name.startswith(_PLUGIN_MODULES):
            try:
                plugin = importlib.import_module(module.name)
                libraries[plugin.get_ep_name()] = str(plugin.get_library_path())
            except Exception as error:  # another's module may raise anything
                raise InputError(f"the provider plugin {module.name} cannot be used: {error}") from error
    return libraries


def _devices_of(library: str, provider: str) -> list[Any]:
    import onnxruntime

    _register(library, Path(library).stem if _is_library(provider) else provider)
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name != CPU]
    devices = [device for device in devices if Path(device.ep_metadata.get("library_path", "")) == Path(library)]
    if not devices:
        raise NotStarted("the plugin finds no device to run on")
    return devices


@cache
def _register(library: str, name: str) -> None:
    """A second registration in one process would be an error."""
    import onnxruntime

    onnxruntime.register_execution_provider_library(name, library)
