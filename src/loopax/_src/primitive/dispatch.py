"""Decides how a call of a kernel reaches `jax.jit`, whose cache keeps the traces.

Note [Needs]. `jax.jit` has a fast way in, in C++, but it sorts dicts and takes NumPy's arrays for its own.
Once its integers are checked, a call goes straight there, until one of the kernel's traces shows a need for
more. That trace ends with `_Unmet`, and from then on Python takes each call apart and does what the needs
ask. The needs are part of the key. So no call finds a trace that was made for fewer, nor a key whose first
call has raised, for which JAX never takes the fast way again.

Note [Static by need]. A string, a function or an enum is always static. An integer is static only if it sets
the shape of a result, and a bool if the kernel cannot be compiled otherwise. To find those, a refused call is
traced with all its concrete integers static, and then each in turn is made an operand again if that still
compiles. If one is left that sets no shape, the refusal stands, and says to name it as static: otherwise each
of its values would be compiled unseen.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from loopax._src import frontend, ir
from loopax._src.base import compat, narrowing, objects, tracebacks
from loopax._src.base.errors import KernelError, Location
from loopax._src.primitive import arguments, direct, in_place
from loopax._src.primitive.arguments import Leaf, Slot
from loopax._src.primitive.direct import Outcome
from loopax._src.primitive.packing import Packing
from loopax._src.runtime.handler import HANDLER
from loopax._src.runtime.interrupts import raise_interrupt

_Need = Literal["arguments", "refs", "writes", "prints", "lengths"]
_AS_IT_IS = contextlib.nullcontext()
_MOST_TRIALS = 32  # integers past these stay static together


class _Unmet(TypeError):
    """Its arguments are needs."""


class _Key(NamedTuple):
    shape: arguments.Shape
    needs: frozenset[_Need]
    is_direct: bool = False  # it is false too where that makes no difference
    written: in_place.Arrays = ()


@dataclasses.dataclass(frozen=True)
class Target:
    """A kernel, or a grid of one."""

    name: str
    location: Location | None
    trace: Callable[..., frontend.Traced]  # of the arguments, the keywords, `stops_at_write` and `is_direct`
    on_error: str
    tape_bytes: int | None
    static_argnames: tuple[str, ...]
    signature: inspect.Signature | None  # without a grid's indices


class Dispatcher:
    # Not attributes of the instance: JAX copies those onto a function that wraps this one, over its own.
    lower = property(lambda self: self._plain.lower)
    trace = property(lambda self: self._plain.trace)
    eval_shape = property(lambda self: self._plain.eval_shape)

    def __init__(self, target: Target) -> None:
        parameters = list(target.signature.parameters.values()) if target.signature else []
        names = target.static_argnames
        positions = (
            k for k, p in enumerate(parameters) if p.name in names and p.kind == p.POSITIONAL_OR_KEYWORD
        )
        self._target, self._declared = target, frozenset[Slot]({*names, *positions})
        self._needs: frozenset[_Need] = frozenset()
        self._needed: frozenset[Leaf] = frozenset()
        self._plain, self._direct = self._jit(_run_plain), self._jit(_run_direct)
        self._keyed, self._probe = self._jit(_run_keyed, True), self._jit(_probe, True)
        self._call_direct, self._call_keyed = Packing(self._direct), Packing(self._keyed, statics=1)
        functools.update_wrapper(self, self._plain, updated=())
        self.attempt: Callable[..., Any] = self._call_fast  # with what is known to be needed so far

    def _jit(self, function: Callable[..., Any], has_key: bool = False) -> Any:
        target, declared = self._target, self._declared

        def run(*_args: Any, **_kwargs: Any) -> Any:  # `jax.jit` fails on a keyword with either name
            return function(target, *_args) if has_key else function(target, _args, _kwargs, declared)

        run.__name__ = run.__qualname__ = target.name
        if target.static_argnames and not has_key:
            run.__signature__ = target.signature  # type: ignore[attr-defined]
        static: Any = (
            {"static_argnums": 0} if has_key else {"static_argnames": target.static_argnames or None}
        )
        # Inlined, so that the launch's lowering sees whether it stands directly in a `shard_map`.
        return jax.jit(run, **static, inline=compat.INLINE_WHEN_TRACED)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        while True:
            try:
                result = self.attempt(*args, **kwargs)
                return result.value() if type(result) is Outcome else result
            except Exception as error:
                if not self.recover(error, args, kwargs):
                    raise

    def jaxpr(self, *args: Any) -> Any:
        """That of a direct call."""
        try:
            return self._jaxpr(self._needed, args, {})
        except Exception as error:
            if not self.recover(error, args, {}):
                raise
        return self.jaxpr(*args)

    def recover(self, error: Exception, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the call should be tried again."""
        __tracebackhide__ = True
        if isinstance(error, ValueError | jax.errors.JaxRuntimeError):
            raise_interrupt(error)
        elif isinstance(error, KernelError | TypeError | OverflowError) and self._learn(error, args, kwargs):
            return True
        if isinstance(error, frontend.RunTimeLength):
            error.__class__ = KernelError  # type: ignore[assignment]
        tracebacks.hide_outer_frames(error)
        return False

    def _learn(self, error: Exception, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Takes on more needs, or makes more arguments static, if that may mend `error`."""
        __tracebackhide__ = True
        leaves = dict(arguments.leaves(args, kwargs, self._declared))
        if any(isinstance(x, np.random.Generator | np.random.RandomState) for x in leaves.values()):
            raise KernelError(
                "A kernel cannot take a NumPy generator, whose state is hidden from JAX.",
                "Pass a key to the kernel and use jax.random.",
            ) from None
        for looped in filter(objects.is_data, leaves.values()):
            raise KernelError(
                f"A kernel cannot take a `{type(looped).__name__}` that leads back to itself.",
                "Pass arrays of its fields, with positions in place of links, or build it in the kernel.",
            ) from None
        is_fast = self.attempt == self._call_fast
        if isinstance(error, _Unmet):
            self._needs = self._needs.union(error.args)
        elif isinstance(error, OverflowError):  # an array that is written to keeps its width
            if "writes" in self._needs:
                return False
            with contextlib.suppress(KernelError, OverflowError):
                self._jaxpr(self._needed, args, kwargs)
            if "writes" not in self._needs:
                return False
        elif not (is_fast and arguments.has_objects(args, kwargs, self._declared)):
            integers = [
                k for k, x in leaves.items() if arguments.is_concrete(x, "biu") and k not in self._needed
            ]
            if not isinstance(error, KernelError) or not self._mend(error, integers, args, kwargs):
                return False
        self.attempt = self._call_with_care
        return True

    def _call_fast(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if kwargs or self._declared:
            named = (*enumerate(args), *kwargs.items())
            narrowing.check([x for slot, x in named if slot not in self._declared], self._target.name)
            return self._direct(*args, **kwargs)
        narrowing.check(args, self._target.name)
        return self._call_direct(*args)

    def _call_with_care(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # JAX gives away a Ref's memory to run a program, and an exception would keep it from coming back.
        with HANDLER.interrupts.held() if "refs" in self._needs else _AS_IT_IS:
            key, operands, written = self._prepare(self._needed, args, kwargs)
            narrowing.check(operands, self._target.name)
            if key.is_direct and "refs" in key.needs and jax.default_backend() == "cpu":
                # An operand that an earlier failure has spoilt would fail the whole program.
                for x in operands:
                    if isinstance(x, jax.Array):
                        x.block_until_ready()
            if key.is_direct and "prints" in key.needs:
                outcome = self._step_by_step(key, operands)
            else:
                outcome = self._call_keyed(key, *operands)
        if key.is_direct and type(outcome) is Outcome:
            outcome.raise_failure()
            in_place.write_back(written, key.written, outcome.written)
        return outcome

    def _step_by_step(self, key: _Key, operands: Sequence[Any]) -> Any:
        """Prints may raise, so they must not be in one program with the Refs."""
        traced = self._keyed.trace(key, *operands)
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), jaxpr_as_fun(traced.jaxpr)(*operands))

    def _prepare(self, needed: Collection[Leaf], args: Any, kwargs: Any) -> tuple[_Key, list[Any], list[Any]]:
        """The key and the operands of a call, and the NumPy arrays that it writes to."""
        __tracebackhide__ = True
        shape, operands = arguments.split(args, kwargs, self._declared, needed)
        needs, written = self._needs, list[np.ndarray]()
        key = _Key(shape, needs, not needs.isdisjoint(("refs", "writes", "lengths")) and direct.is_direct())
        if "writes" in needs and (arrays := in_place.among(operands)):
            found = self._probe(_Key(shape, needs, True, arrays), *operands)
            if found.arrays and not key.is_direct:
                self._keyed.trace(key, *operands)  # A store is refused at its line, and only `+=` gets past.
                raise in_place.not_direct(self._target.location)
            key = key._replace(written=found.arrays)
            operands, written = in_place.as_operands(operands, found)
        return key, operands, written

    def _jaxpr(self, needed: Collection[Leaf], args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        while True:
            try:
                key, operands, _ = self._prepare(needed, args, kwargs)
                return self._keyed.trace(key, *operands).jaxpr.jaxpr
            except _Unmet as unmet:
                self._needs = self._needs.union(unmet.args)

    def _mend(self, error: KernelError, integers: Sequence[Leaf], args: Any, kwargs: Any) -> bool:
        """Makes integers static, or else allows a result of run-time length, if either is the cure."""
        __tracebackhide__ = True
        needed = self._needed.union(integers)
        found = self._outcome(needed, args, kwargs) if integers else error
        if isinstance(found, frontend.RunTimeLength) and "lengths" not in self._needs and direct.is_direct():
            self._needs |= {"lengths"}
            return True
        if isinstance(found, KernelError):  # which no integer can mend
            if found is error:
                return False
            raise found from found.__cause__
        causes: dict[Leaf, KernelError] = {}
        for leaf in integers[:_MOST_TRIALS]:
            without = (
                self._outcome(needed - {leaf}, args, kwargs) if needed - {leaf} != self._needed else error
            )
            if isinstance(without, KernelError):
                causes[leaf] = without
            else:
                needed -= {leaf}
        for leaf, cause in causes.items():
            if not isinstance(cause, frontend.RunTimeLength) and self._is_free(
                leaf, needed, found, args, kwargs
            ):
                names = list(self._target.signature.parameters) if self._target.signature else []
                name = names[slot] if isinstance(slot := leaf[0], int) and slot < len(names) else slot
                fix = f"Or compile it for each value of `{name}`, with static_argnames={name!r}."
                cause.add_note(fix)
                raise cause from cause.__cause__
        self._needed = needed
        return True

    def _is_free(self, leaf: Leaf, needed: Collection[Leaf], shapes: Any, args: Any, kwargs: Any) -> bool:
        """Whether it can take far other values, as an axis cannot, and the results keep their shapes."""
        value = np.asarray(dict(arguments.leaves(args, kwargs, self._declared))[leaf]).item()

        def outcome(x: int) -> Any:
            return self._outcome(needed, *arguments.replaced(args, kwargs, leaf, x))

        if isinstance(value, bool) or outcome(2 * abs(value) + 5) != shapes:
            return False
        return all(isinstance(x, KernelError) or x == shapes for x in map(outcome, (value // 2, 1)))

    def _outcome(self, needed: Collection[Leaf], args: Any, kwargs: Any) -> Any:
        """The shapes of the results, or the refusal."""
        try:
            return [x.aval.shape for x in self._jaxpr(needed, args, kwargs).outvars]
        except KernelError as error:
            return error


def _run_plain(target: Target, args: Any, kwargs: Any, _: Collection[Slot]) -> Any:
    """For `lower` and its kin, which have the meaning that they have for `jax.jit`."""
    result = direct.launch(target.trace(args, kwargs, False), target.on_error, target.tape_bytes, False)
    return result.value() if type(result) is Outcome else result


def _run_direct(target: Target, args: Any, kwargs: Any, declared: Collection[Slot]) -> Any:
    parameters = target.signature.parameters.values() if target.signature else None
    sees_keywords = parameters is None or any(p.kind == p.VAR_KEYWORD for p in parameters)
    is_hidden = (sees_keywords and len(kwargs) > 1) or arguments.hides_something(args, kwargs, declared)
    has_refs = _has_refs(x for _, x in arguments.leaves(args, kwargs, declared))
    _require(frozenset(), arguments=is_hidden, refs=has_refs)
    return _run(target, args, kwargs, frozenset(), False, False)


def _run_keyed(target: Target, key: _Key, *operands: Any) -> Any:
    _require(key.needs, refs=(has_refs := _has_refs(operands)))
    args, kwargs = arguments.join(key.shape, in_place.as_writable(operands, key.written))
    with HANDLER.interrupts.held(False):
        return _run(target, args, kwargs, key.needs, key.is_direct, has_refs)


def _run(
    target: Target, args: Any, kwargs: Any, needs: frozenset[_Need], is_direct: bool, has_refs: bool
) -> Any:
    try:
        traced = target.trace(args, kwargs, "writes" not in needs, is_direct and "lengths" in needs)
    except frontend.Write:
        raise _Unmet("writes") from None
    has_refs |= traced.has_refs
    prints = has_refs and traced.program.body.has(ir.Print)
    _require(needs, refs=has_refs, prints=prints)
    catches = is_direct and (has_refs or bool(traced.written) or traced.has_open)
    return direct.launch(traced, target.on_error, target.tape_bytes, catches)


def _probe(target: Target, key: _Key, *operands: Any) -> in_place.Written:
    """Which of the NumPy arrays the kernel writes to. As a jitted function, it has the same cache."""
    given = in_place.as_writable(operands, key.written, is_trial=True)
    with HANDLER.interrupts.held(False):
        traced = target.trace(*arguments.join(key.shape, given), False, "lengths" in key.needs)
    arrays = tuple(array for array in key.written if given[array.position] in traced.written)
    return in_place.Written(arrays, traced.closed_over)


def _has_refs(leaves: Any) -> bool:
    return any(isinstance(x, jax.Ref) for x in leaves)


def _require(needs: frozenset[_Need], **found: bool) -> None:
    if unmet := [need for need, is_found in found.items() if is_found and need not in needs]:
        raise _Unmet(*unmet)
