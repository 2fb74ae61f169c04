"""The Python half of the one XLA FFI handler: it registers the handler, and compiles payloads.

XLA calls a handler as soon as it is registered, and never forgets it. So the import compiles only its small
entries, and a process has one `Handler` however often this package is imported.
"""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from loopax._src.base import registries
from loopax._src.runtime import machine, payload, sites, xla
from loopax._src.runtime.cores import cores
from loopax._src.runtime.interrupts import Interrupts
from loopax._src.runtime.loaded import Libraries, Watcher
from loopax._src.runtime.plugin import Plugin

TARGET = "loopax_cpu_v1"

_libc = ctypes.CDLL(None)
_malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", _libc))
_Function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _payload_of(frame: Any) -> bytes:
    if frame.attrs_size != 1 or ctypes.c_int32.from_address(frame.attrs_types).value != xla.STRING:
        raise payload.PayloadError("the stored code is damaged: the call has no payload")
    span = xla.ByteSpan.from_address(ctypes.c_int64.from_address(frame.attrs_attrs).value)
    return ctypes.string_at(span.ptr, span.len)


def _as_handler(stage: Callable[[Any], int]) -> int:
    """The address of an `XLA_FFI_Handler` that calls `stage`, and turns its exception into XLA's error."""

    def handle(frame_address: int) -> int:
        frame = xla.CallFrame.from_address(frame_address)
        try:
            return stage(frame)
        except BaseException as error:  # ctypes would swallow it and return garbage to XLA
            text = f"loopax could not load a kernel: {str(error) or type(error).__name__}"
            message = ctypes.create_string_buffer(text.encode(errors="replace"))
            return xla.call(
                frame, "Error_Create", message=ctypes.addressof(message), errc=xla.INVALID_ARGUMENT
            )

    return _address(machine.keep_forever(_Function(handle)))


class Handler:
    def __init__(self) -> None:
        # Functions of this process that payloads may call. Their names start with `loaded.FOREIGN_PREFIX`.
        self.foreign: dict[str, int] = {}
        self.plugin: Plugin | None = None
        self.interrupts = Interrupts()
        self._libraries = Libraries(self.foreign)
        self._nodes: dict[bytes, Any] = {}  # by checksum
        self._lock = threading.Lock()
        load_section = _as_handler(self._load_section)
        self._shared = sites.Shared(
            instantiate=_as_handler(self._instantiate),
            load_section=load_section,
            execute_section=load_section,
        )
        self._type_id = ctypes.addressof(self._shared) + sites.Shared.type_id.offset
        entries = str(sites.entry_module(ctypes.addressof(self._shared)))
        self._program_entry, self.section_entry, delete_site = machine.load_support(entries, sites.ENTRIES)
        self._type_info = xla.TypeInfo(ctypes.sizeof(xla.TypeInfo), 0, delete_site)

    def register(self) -> None:
        """JAX holds these registrations back until its back ends start."""
        type_id, type_info = ctypes.c_void_p(self._type_id), ctypes.pointer(self._type_info)
        jax.ffi.register_ffi_type(
            TARGET, {"type_id": jax.ffi.pycapsule(type_id), "type_info": jax.ffi.pycapsule(type_info)}
        )
        entry = jax.ffi.pycapsule(_Function(self._program_entry))
        jax.ffi.register_ffi_target(TARGET, {"instantiate": entry, "execute": entry})
        registries.when_cuda_plugin_loads(self._join)

    def _join(self, c_api: Any) -> None:
        self.plugin = Plugin(c_api)
        self.plugin.lend(TARGET, self.section_entry)

    def _new_site(self, contents: payload.Contents) -> Any:
        """The caller holds the lock."""
        if not self._shared.execute_program:
            native = str(sites.module(ctypes.addressof(self._shared)))
            program, section, insert, trim = machine.load_support(native, sites.FUNCTIONS)
            self._insert, self._trim = _Function(insert), _Function(trim)
            self.interrupts.start()
            self._shared.execute_section, self._shared.execute_program = section, program
        site = self._libraries.new_site(contents, cores())
        site.interrupts = self.interrupts.address
        return site

    def _instantiate(self, frame: Any) -> int:
        contents = payload.unpack(_payload_of(frame))
        with self._lock:
            site = self._new_site(contents)
        state = _malloc(ctypes.sizeof(site))  # XLA deletes it with the executable.
        if not state:
            raise MemoryError
        ctypes.memmove(state, ctypes.addressof(site), ctypes.sizeof(site))
        return xla.call(
            frame, "State_Set", ctx=frame.ctx, stage=xla.INSTANTIATE, type_id=self._type_id, state=state
        )

    def preload(self, stored: bytes) -> None:
        """Compiles a payload that a CPU section of a GPU program will call.

        The plugin does not say when it destroys a program, so this site is never deleted.
        """
        contents = payload.unpack(stored)
        with self._lock:
            if contents.digest not in self._nodes:
                node = sites.Node(digest=tuple(contents.digest), site=self._new_site(contents))
                self._nodes[contents.digest] = node
                self._insert(ctypes.addressof(node))

    @contextlib.contextmanager
    def watching(self, watcher: Watcher) -> Iterator[None]:
        self._libraries.watchers.append(watcher)
        try:
            yield
        finally:
            self._libraries.watchers.remove(watcher)

    def free_kept_memory(self) -> int:
        """Frees the working memory that is kept between calls, and gives its size in bytes."""
        return self._trim(0) if self._shared.execute_program else 0

    def _load_section(self, frame: Any) -> int:
        """The first call of a payload in a section that another process lowered."""
        self.preload(_payload_of(frame))
        return _Function(self._shared.execute_section)(ctypes.addressof(frame))


def _install() -> Handler:
    # `sys` outlives a reload of this package, and its removal from `sys.modules`.
    name = f"_{TARGET}"
    if not hasattr(sys, name):
        handler = machine.keep_forever(Handler())
        handler.register()
        setattr(sys, name, handler)
    return getattr(sys, name)


HANDLER = _install()
