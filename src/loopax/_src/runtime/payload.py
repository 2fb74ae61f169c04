"""The stored form of CPU code: see docs/formats.md."""

import enum
import hashlib
import struct
import zlib
from typing import NamedTuple

from llvmlite import binding as llvm

MAGIC = b"loopax"
VERSION = 3
DIGEST_OFFSET, DIGEST_BYTES = 8, 32
_HEADER = struct.Struct(f"<6sH{DIGEST_BYTES}s")  # magic, version, SHA-256 of the rest
_OPTIMISE, _ANY_ORDER = 1, 2  # bits of the flags byte


class PayloadError(ValueError):
    """Stored code that this process cannot load."""


class OnFailure(enum.IntFlag):
    """More bits of the flags byte. With neither, the call only raises."""

    CATCH = 4  # It does not raise. An added last result takes the message, and is otherwise zeros.
    ECHO = 8  # It first writes the message to stderr.


class Contents(NamedTuple):
    bitcode: bytes
    optimise: bool
    in_order: bool
    digest: bytes
    on_failure: int


def pack(llvm_ir: str, *, optimise: bool, in_order: bool = False) -> bytes:
    """Stores a module that follows the entry ABI. Equal arguments give equal bytes.

    `optimise` asks for LLVM's full pipeline, which code that is vectorised already does not need.
    `in_order` lets a unit wait for an earlier one: see Note [Sharing a job].
    """
    with llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
        module.verify()
        module.triple = module.data_layout = ""
        bitcode = module.as_bitcode()
    flags = (_OPTIMISE if optimise else 0) | (0 if in_order else _ANY_ORDER)
    return _with_header(bytes([flags]) + zlib.compress(bitcode))


def with_flag(payload: bytes, flag: OnFailure) -> bytes:
    return _with_header(bytes([payload[_HEADER.size] | flag]) + payload[_HEADER.size + 1 :])


def _with_header(body: bytes) -> bytes:
    return _HEADER.pack(MAGIC, VERSION, hashlib.sha256(body).digest()) + body


def unpack(payload: bytes) -> Contents:
    if len(payload) <= _HEADER.size or not payload.startswith(MAGIC):
        raise PayloadError("the stored code is damaged: it has no loopax header")
    _, version, digest = _HEADER.unpack_from(payload)
    if version > VERSION:
        raise PayloadError(
            f"the stored code has format version {version}, and this loopax reads up to {VERSION}: "
            "upgrade loopax"
        )
    body = payload[_HEADER.size :]
    if version == 0 or hashlib.sha256(body).digest() != digest:
        raise PayloadError("the stored code is damaged: its checksum does not match")
    flags, bitcode = body[0], zlib.decompress(body[1:])
    on_failure = flags & (OnFailure.CATCH | OnFailure.ECHO)
    return Contents(bitcode, bool(flags & _OPTIMISE), not flags & _ANY_ORDER, digest, on_failure)
