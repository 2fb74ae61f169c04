"""The machine code of payloads, each compiled once and kept while a call site refers to it.

Note [Freeing machine code]
XLA deletes a site with its executable, after the last call has returned. A pool thread that starts later than
that runs only the runtime's own code, which is never freed. The deletion may come on any thread, or while
the interpreter exits, so it is native code that only counts. Before it loads anything new, Python unloads
the code whose sites have all been deleted.
"""

import ctypes
from collections.abc import Callable

from loopax._src.base import abi
from loopax._src.runtime import machine, payload
from loopax._src.runtime.worker import Site

FOREIGN_PREFIX = "loopax_foreign_"

_NAMES = (abi.PLAN_NAME, abi.RUN_NAME, abi.RESULTS_NAME)

Watcher = Callable[[bytes, int], None]
"""Takes each object file that is loaded, and the address of its `abi.RUN_NAME`."""


class _Library:
    def __init__(self, contents: payload.Contents, foreign: dict[str, int], watchers: list[Watcher]) -> None:
        object_file, undefined = machine.compile_kernel(contents.bitcode, contents.optimise)
        imports = [name for name in undefined if name.startswith(FOREIGN_PREFIX)]
        if not all(name in foreign for name in imports):
            raise payload.PayloadError("it is a numba_call of another process: compile the program here")
        self.code = machine.link(object_file, _NAMES, {name: foreign[name] for name in imports})
        for watcher in watchers:
            watcher(object_file, self.code[abi.RUN_NAME])
        self.grows_tape = "realloc" in undefined
        self.sites, self.releases = 0, ctypes.c_int64()


class Libraries:
    """The payloads that are loaded. The caller holds a lock."""

    def __init__(self, foreign: dict[str, int]) -> None:
        self._foreign = foreign
        self.watchers: list[Watcher] = []
        self._by_digest: dict[bytes, _Library] = {}

    def new_site(self, contents: payload.Contents, cores: int) -> ctypes.Structure:
        """A `Site` for the payload, whose code stays loaded until `delete_site` has been called on a copy."""
        if contents.digest not in self._by_digest:
            self._unload_unused()
            self._by_digest[contents.digest] = _Library(contents, self._foreign, self.watchers)
        library = self._by_digest[contents.digest]
        library.sites += 1
        addresses = (library.code[name] for name in _NAMES)
        releases = ctypes.addressof(library.releases)
        fields = {"cores": cores, "releases": releases, "on_failure": contents.on_failure}
        return Site(*addresses, contents.in_order, library.grows_tape, **fields)

    def _unload_unused(self) -> None:
        unused = [digest for digest, each in self._by_digest.items() if each.releases.value == each.sites]
        for digest in unused:
            self._by_digest.pop(digest).code.close()
