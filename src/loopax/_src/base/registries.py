"""JAX's registries of FFI handlers and plugins, which only the CPU sections of GPU programs need."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from loopax._src.base import private

_load = functools.partial(private.load, "In a GPU program, on_cpu or numba_call")


def cpu_handlers() -> dict[str, dict[str, Any]]:
    """The capsules of the FFI handlers that are registered for the CPU, by target and by stage."""
    queue = _load("lib:xla_client._custom_callback").get("cpu", [])
    waiting = {name: fn for name, fn, version, _ in queue if version == 1}
    bundles = {name: fn if isinstance(fn, dict) else {"execute": fn} for name, fn in waiting.items()}
    registered = _load("lib:xla_client.custom_call_targets")("cpu")
    return bundles | {name: fn for name, fn in registered.items() if isinstance(fn, dict)}


def plugin_registry() -> tuple[Callable[..., None], dict[str, Any]]:
    """What takes a callback for each plugin, and the plugins by platform."""
    return _load("xla_bridge:register_plugin_callbacks"), _load("xla_bridge:_backend_factories")


def when_cuda_plugin_loads(callback: Callable[[Any], None]) -> None:
    """Calls back with the capsule of the plugin's `PJRT_Api`, now or once JAX finds it.

    This runs on import, so it does not raise. A section that needs the plugin asks for the registry again.
    """
    with contextlib.suppress(private.MissingName):
        register, factories = plugin_registry()

        def if_cuda(c_api: Any) -> None:
            if c_api is getattr(factories.get("cuda"), "c_api", None):
                callback(c_api)

        register(if_cuda)
