"""Where the execute stage finds the compiled code of a call, as native code.

In a CPU program, XLA keeps a site for each call, which the instantiate stage made. A CPU section of a GPU
program has no such stage, so there a table of ours holds one site for each payload, under its checksum.
"""

from ctypes import c_int64, c_uint8

from loopax._src.runtime import execute, payload, xla
from loopax._src.runtime.words import Code, Module, Word, layout
from loopax._src.runtime.worker import Site

_BUCKETS = 256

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

ENTRIES = ("program_entry", "section_entry", "delete_site")
FUNCTIONS = ("execute_program", "execute_section", "insert", "trim")


def entry_module(shared_address: int) -> Module:
    """The functions that XLA is given. The handlers answer what registration asks, and forward the rest."""
    module = Module()
    for name in ENTRIES:
        c = Code(module, name, 1)
        frame, shared = c.args[0].view(xla.CallFrame), c.word(shared_address).view(Shared)
        extension = frame["extension_start"].view(xla.MetadataExtension)
        with c.when(extension.address != 0), c.when(extension["type"] == xla.METADATA_EXTENSION):
            major, minor = xla.API_VERSION
            metadata = extension["metadata"].view(xla.Metadata)
            metadata.set(api_version_major_version=major, api_version_minor_version=minor, traits=0)
            c.ret()
        if name == "program_entry":
            stage = c.select(frame["stage"] == xla.EXECUTE, shared["execute_program"], shared["instantiate"])
        else:
            stage = shared["execute_section"]
        c.ret(c.call(stage, frame.address))
    _delete_site(module)
    return module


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
