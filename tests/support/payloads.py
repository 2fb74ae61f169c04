"""Hand-written LLVM modules that follow the entry ABI, for tests of the runtime."""

from loopax._src.runtime.payload import pack

_TEMPLATE = """
@loopax_results = constant [{count} x i8] [{modes}]
{declarations}

define void @loopax_plan(ptr %buffers, ptr %plan) {{
  %dims.at = getelementptr ptr, ptr %buffers, i64 1
  %dims = load ptr, ptr %dims.at
  %units = load i64, ptr %dims
  %filled = insertvalue [3 x i64] [i64 0, i64 {cost}, i64 {scratch_bytes}], i64 %units, 0
  store [3 x i64] %filled, ptr %plan
  ret void
}}

define internal i32 @unit(i64 %i, ptr %worker, ptr %message, {parameters}) {{
entry:
{body}
}}

define i32 @loopax_run(ptr %buffers, i64 %begin, i64 %end, ptr %worker) {{
entry:
  %message = getelementptr i8, ptr %worker, i64 24
{loads}
  br label %head
head:
  %i = phi i64 [%begin, %entry], [%next, %body]
  %status = phi i32 [0, %entry], [%failed, %body]
  %inside = icmp slt i64 %i, %end
  %fine = icmp eq i32 %status, 0
  %more = and i1 %inside, %fine
  br i1 %more, label %body, label %done
body:
  %failed = call i32 @unit(i64 %i, ptr %worker, ptr %message, {parameters})
  %next = add i64 %i, 1
  br label %head
done:
  ret i32 %status
}}
"""


def module(body, buffers, modes, *, cost=1, scratch_bytes=0, declarations=""):
    """One unit for each row of the first buffer. `body` sees `%i` and the data of `buffers` by name."""
    names = buffers.split()
    loads = (
        f"  %{name}.at = getelementptr ptr, ptr %buffers, i64 {2 * k}\n  %{name} = load ptr, ptr %{name}.at"
        for k, name in enumerate(names)
    )
    return _TEMPLATE.format(
        count=len(modes),
        modes=", ".join(f"i8 {mode}" for mode in modes),
        declarations=declarations,
        cost=cost,
        scratch_bytes=scratch_bytes,
        parameters=", ".join(f"ptr %{name}" for name in names),
        body=body,
        loads="\n".join(loads),
    )


def payload(*args, optimise=False, **kwargs):
    return pack(module(*args, **kwargs), optimise=optimise)


DOUBLE = """
  %p = getelementptr float, ptr %x, i64 %i
  %q = getelementptr float, ptr %out, i64 %i
  %v = load float, ptr %p
  %w = fadd float %v, %v
  store float %w, ptr %q
  ret i32 0
"""

SUM = """
  %p = getelementptr TYPE, ptr %x, i64 %i
  %v = load TYPE, ptr %p
  %old = load TYPE, ptr %out
  %new = ADD TYPE %old, %v
  store TYPE %new, ptr %out
  ret i32 0
"""


def double(**kwargs):
    return payload(DOUBLE, "x out", [0], **kwargs)


def total(type_="float", **kwargs):
    """Adds the elements of the operand to the first element of the result."""
    add = "add" if type_.startswith("i") else "fadd"
    return payload(SUM.replace("TYPE", type_).replace("ADD", add), "x out", [2], **kwargs)


_FORKS = """
  %request.row = getelementptr [4 x i64], ptr %request, i64 %i
  %fields = load [4 x i64], ptr %request.row
  %steps = extractvalue [4 x i64] %fields, 0
  %count = extractvalue [4 x i64] %fields, 1
  %cost = extractvalue [4 x i64] %fields, 2
  %scratch_bytes = extractvalue [4 x i64] %fields, 3
  %row = getelementptr [{size} x i64], ptr %out, i64 %i
  %context = alloca %Context
  %with.x = insertvalue %Context zeroinitializer, ptr %x, 0
  %with.row = insertvalue %Context %with.x, ptr %row, 1
  %with.parent = insertvalue %Context %with.row, ptr %worker, 2
  %with.count = insertvalue %Context %with.parent, i64 %count, 3
  %with.bytes = insertvalue %Context %with.count, i64 %scratch_bytes, 4
  %fork.at = getelementptr i8, ptr %worker, i64 1048
  %fork = load ptr, ptr %fork.at
  br label %again
again:
  %step = phi i64 [0, %entry], [%next, %again]
  %filled = insertvalue %Context %with.bytes, i64 %step, 5
  store %Context %filled, ptr %context
  %status = call i32 %fork(ptr %worker, ptr @task, ptr %context, i64 %count, i64 %cost, i64 %scratch_bytes)
  %next = add i64 %step, 1
  %inside = icmp slt i64 %next, %steps
  %fine = icmp eq i32 %status, 0
  %more = and i1 %inside, %fine
  br i1 %more, label %again, label %done
done:
  ret i32 %status
"""

_TASK = """
%Context = type {{ptr, ptr, ptr, i64, i64, i64}}

define internal i32 @iteration(i64 %i, i64 %begin, i64 %end, ptr %worker, %Context %context) {{
entry:
  %x = extractvalue %Context %context, 0
  %out = extractvalue %Context %context, 1
  %parent = extractvalue %Context %context, 2
  %count = extractvalue %Context %context, 3
  %scratch_bytes = extractvalue %Context %context, 4
  %step = extractvalue %Context %context, 5
{body}
}}

define internal i32 @task(ptr %context.at, i64 %begin, i64 %end, ptr %worker) {{
entry:
  %context = load %Context, ptr %context.at
  br label %body
body:
  %i = phi i64 [%begin, %entry], [%next, %body]
  %status = call i32 @iteration(i64 %i, i64 %begin, i64 %end, ptr %worker, %Context %context)
  %next = add i64 %i, 1
  %inside = icmp slt i64 %next, %end
  %fine = icmp eq i32 %status, 0
  %more = and i1 %inside, %fine
  br i1 %more, label %body, label %done
done:
  ret i32 %status
}}
"""


def forking(body, size, declarations=""):
    """Each unit forks once a step, as its row of the first operand asks: steps, count, cost, scratch bytes.

    `body` is iteration `%i` of the task. Its `%x` is the second operand, and `%out` the unit's row of `size`
    words in the result.
    """
    declarations += _TASK.format(body=body)
    return payload(_FORKS.format(size=size), "request x out", [1], cost=10**9, declarations=declarations)
