import re

import jax.numpy as jnp
import numpy as np
import pytest
from support import backends

from loopax._src.base import settings


class Adverse(backends.GpuStandIn):
    """Takes liberties that a GPU may: results start as garbage, and blocks and threads run from the last."""

    order = tuple(reversed(range(32)))

    @classmethod
    def launch(cls, ptx, name, results, *operands, aliases, **options):
        fresh = [k for k in range(len(results)) if k not in aliases.values()]
        garbage = [jnp.full(results[k].shape, _garbage(results[k].dtype)) for k in fresh]
        ptx = ptx.replace(f"{name}(", f"{name}(" + "".join(f".param .u64 garbage{k}, " for k in fresh), 1)
        ptx = re.sub(r"mov\.u32\s+(%\w+), %ctaid\.x;", _LAST_BLOCK_FIRST, ptx)
        if ".sync" in ptx:
            options["order"] = cls.order
        else:  # which is quicker
            last = options["block"][0] - 1
            ptx = re.sub(r"mov\.u32\s+(%\w+), %tid\.x;", rf"\g<0> xor.b32 \1, \1, {last};", ptx)
        aliases = dict(enumerate(fresh)) | {len(fresh) + k: result for k, result in aliases.items()}
        return backends.GpuStandIn.launch(ptx, name, results, *garbage, *operands, aliases=aliases, **options)


_LAST_BLOCK_FIRST = r"{ .reg .b32 %n; \g<0> mov.u32 %n, %nctaid.x; not.b32 \1, \1; add.s32 \1, \1, %n; }"


def _garbage(dtype):
    """Bytes of 0x7F are huge as a float, and far outside any array as an index."""
    return np.True_ if dtype == np.bool_ else np.frombuffer(b"\x7f" * 8, dtype)[0]


@pytest.fixture(params=[name for name in backends.NAMES if name in ("ptx", "gpu")])
def cuda_plan(request):
    """Runs the test on a GPU where there is one, and on the CPU. Stages are chosen by cost alone."""
    stand_in = Adverse if request.param == "ptx" else None
    with backends.use(request.param), settings.override(stages=0, gpu_stand_in=stand_in):
        yield
