"""The runtime's structures against XLA's header and against the entry ABI."""

import ctypes
import re
import shutil
import subprocess

import jax
import pytest
from llvmlite import binding as llvm

from loopax._src.base import abi
from loopax._src.runtime import execute, worker, xla


def _facts():
    structures = [xla.Metadata, xla.MetadataExtension, xla.ByteSpan, xla.TypeInfo, xla.Buffer, xla.CallFrame]
    for structure in [*structures, xla.Api, *xla.ARGUMENTS.values()]:
        name = f"XLA_FFI_{structure.__name__}"
        for field, _ in structure._fields_:
            member = re.sub(r"^(args|rets|attrs|api_version)_", r"\1.", field)
            if structure is xla.Api:
                if field not in xla.ARGUMENTS:
                    continue
                member = f"XLA_FFI_{field}"
            elif structure is xla.MetadataExtension and field != "metadata":
                member = f"extension_base.{field}"
            yield f"offsetof({name}, {member}) == {getattr(structure, field).offset}"
            yield f"sizeof((({name}*)0)->{member}) == {getattr(structure, field).size}"
    for name, structure in xla.ARGUMENTS.items():
        yield f"XLA_FFI_{name}_Args_STRUCT_SIZE <= {ctypes.sizeof(structure)}"
    for prefix, names in {
        "DataType": "S16 S32 S64 U16 U32 U64 F16 BF16 F32 F64 C64 C128",
        "ExecutionStage": "INSTANTIATE EXECUTE",
        "AttrType": "STRING",
        "Error_Code": "INVALID_ARGUMENT RESOURCE_EXHAUSTED",
    }.items():
        yield from (f"XLA_FFI_{prefix}_{name} == {getattr(xla, name)}" for name in names.split())
    yield f"XLA_FFI_Extension_Metadata == {xla.METADATA_EXTENSION}"
    yield f"XLA_FFI_API_MAJOR == {xla.API_VERSION[0]} && XLA_FFI_API_MINOR >= {xla.API_VERSION[1]}"


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_structures_match_the_header():
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(f'static_assert({x}, "{x}");\n' for x in _facts())
    command = ["g++", "-fsyntax-only", "-fpermissive", "-w", "-I", jax.ffi.include_dir(), "-x", "c++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("structure", "type_"),
    [(execute.Buffer, abi.BUFFER), (execute.Plan, abi.PLAN), (worker.Worker, abi.WORKER)],
)
def test_structures_match_the_entry_abi(structure, type_):
    data = llvm.create_target_data("e-i64:64")
    offsets = [type_.get_element_offset(data, index) for index in range(len(type_.elements))]
    assert [getattr(structure, field).offset for field, _ in structure._fields_] == offsets
    assert ctypes.sizeof(structure) == type_.get_abi_size(data)


def test_the_byte_counts_of_the_entry_abi():
    assert ctypes.sizeof(execute.Buffer) == abi.BUFFER_BYTES
    assert worker.Worker.message.offset == abi.MESSAGE_OFFSET
