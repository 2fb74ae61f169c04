"""Where the execute stage finds the compiled code of a call, as native code.

In a CPU program, XLA keeps a site for each call, which the instantiate stage made. A CPU section of a GPU
program has no such stage, so there a table of ours holds one site for each payload, under its checksum.

Python compiles a payload on a thread that is made for it. On the main thread, a Ctrl-C that came while XLA
was compiling would be raised as the callback began, before any `try`, and ctypes would swallow it.
"""

from ctypes import c_int64, c_uint8

from loopax._src.runtime import execute, payload, xla
from loopax._src.runtime.interrupts import python_api
from loopax._src.runtime.words import Code, Module, Word, layout, words_layout
from loopax._src.runtime.worker import Site

_BUCKETS = 256
_ATTRIBUTES_BYTES = 128  # room for a `pthread_attr_t`
_STACK_BYTES = 16 << 20  # LLVM recurses

# What the handler's Python half shares with its native half.
Shared = layout(
    "Shared",
    type_id=c_int64,
    instantiate=c_int64,  # these four are XLA_FFI_Handlers, of which the first two are in Python
    load_section=c_int64,
    execute_program=c_int64,
    execute_section=c_int64,
    buckets=c_int64 * _BUCKETS,
)
Node = layout("Node", next=c_int64, digest=c_uint8 * payload.DIGEST_BYTES, site=Site)
_Stage = words_layout("Stage", "handler frame")

ENTRIES = ("program_entry", "section_entry", "delete_site")
FUNCTIONS = ("execute_program", "execute_section", "insert", "trim")


def entry_module(shared_address: int) -> Module:
    """The functions that XLA is given. The handlers answer what registration asks, and forward the rest."""
    module = Module()
    for name in ("program_entry", "section_entry"):
        c = Code(module, name, 1)
        frame, shared = c.args[0].view(xla.CallFrame), c.word(shared_address).view(Shared)
        extension = frame["extension_start"].view(xla.MetadataExtension)
        with c.when(extension.address != 0), c.when(extension["type"] == xla.METADATA_EXTENSION):
            major, minor = xla.API_VERSION
            metadata = extension["metadata"].view(xla.Metadata)
            metadata.set(api_version_major_version=major, api_version_minor_version=minor, traits=0)
            c.ret()
        if name == "program_entry":
            with c.when(frame["stage"] != xla.EXECUTE):
                c.ret(c.call("call_aside", shared["instantiate"], frame.address))
        c.ret(c.call(shared[f"execute_{name.removesuffix('_entry')}"], frame.address))
    _call_aside(module)
    _delete_site(module)
    return module


def _call_aside(module: Module) -> None:
    """call_aside(handler, CallFrame*): runs a handler that is in Python, on a new thread if there is one."""
    c = Code(module, "run_stage", 1)
    stage = c.args[0].view(_Stage)
    c.ret(c.call(stage["handler"], stage["frame"]))

    c = Code(module, "call_aside", 2)
    stage = c.local(_Stage, handler=c.args[0], frame=c.args[1])
    attributes, thread, error = c.stack(_ATTRIBUTES_BYTES, 16), c.variable(0), c.variable(0)
    c.call_int("pthread_attr_init", attributes)
    c.call_int("pthread_attr_setstacksize", attributes, _STACK_BYTES)
    status = c.call_int("pthread_create", thread, attributes, c.address_of("run_stage"), stage.address)
    c.call_int("pthread_attr_destroy", attributes)
    with c.when(status != 0):
        c.ret(c.call("run_stage", stage.address))
    # XLA's caller may or may not hold the GIL.
    held = c.call_int(c.word(python_api("PyGILState_Ensure")))
    saved = c.call(c.word(python_api("PyEval_SaveThread")))
    c.call_int("pthread_join", thread.load(), error)
    c.call(c.word(python_api("PyEval_RestoreThread")), saved)
    c.call(c.word(python_api("PyGILState_Release")), held)
    c.ret(error.load())


def _delete_site(module: Module) -> None:
    """delete_site(Site*): XLA calls it when it destroys the executable."""
    c = Code(module, "delete_site", 1)
    site = c.args[0].view(Site)
    site["releases"].atomic("add", 1)
    c.call("free", site.address)
    c.ret()


def module(shared_address: int) -> Module:
    """The rest of the native half, which defines FUNCTIONS."""
    module = Module()
    execute.define(module)
    for function in (_execute_program, _execute_section, _insert):
        function(module, shared_address)
    return module


def _execute_program(module: Module, shared_address: int) -> None:
    c = Code(module, "execute_program", 1)
    frame, type_id = c.args[0].view(xla.CallFrame), c.word(shared_address).view(Shared).at("type_id")
    error, got = xla.emit_call(frame, "State_Get", ctx=frame["ctx"], stage=xla.INSTANTIATE, type_id=type_id)
    with c.when(error != 0):
        c.ret(error)
    c.ret(c.call("execute", frame.address, got["state"]))


def _bucket(c: Code, shared_address: int, digest: Word) -> Word:
    return c.word(shared_address).view(Shared).at("buckets") + (digest.load() & (_BUCKETS - 1)) * 8


def _execute_section(module: Module, shared_address: int) -> None:
    c = Code(module, "execute_section", 1)
    frame = c.args[0].view(xla.CallFrame)
    with c.when(frame["attrs_size"] == 1), c.when(frame["attrs_types"].load(bits=32) == xla.STRING):
        stored = frame["attrs_attrs"].load().view(xla.ByteSpan)
        with c.when(stored["len"] >= payload.DIGEST_OFFSET + payload.DIGEST_BYTES):
            digest = stored["ptr"] + payload.DIGEST_OFFSET
            cursor = c.variable(_bucket(c, shared_address, digest).atomic_load())
            with c.loop(lambda: cursor.load() != 0):
                node = cursor.load().view(Node)
                with c.when(c.call_int("memcmp", node.at("digest"), digest, payload.DIGEST_BYTES) == 0):
                    c.ret(c.call("execute", frame.address, node.at("site")))
                cursor.store(node["next"])
    c.ret(c.call(c.word(shared_address).view(Shared)["load_section"], frame.address))


def _insert(module: Module, shared_address: int) -> None:
    """insert(Node*): publishes a node to readers that take no lock. Writers take one."""
    c = Code(module, "insert", 1)
    node = c.args[0].view(Node)
    bucket = _bucket(c, shared_address, node.at("digest"))
    node["next"] = bucket.load()
    bucket.atomic("xchg", node.address)
    c.ret()
