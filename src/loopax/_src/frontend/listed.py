"""Keeps arrays in memory-held containers from meaning something else than they do in Python.

Note [Arrays in containers]. A list or an object in memory has a copy of each array that it is given, where
Python would share it. No one can tell, as long as one of two sets of rules holds:

- Its arrays are never written to through it. A read gives a copy. The array that was put in must not change
  while the container, or such a copy, is still needed.
- They are, so a read gives a view. Each array that is put in must be new, and needed by no one else. No view
  may be needed after its place has been given to another array.

The first holds until a trace finds a write to a copy. What breaks the rules is refused.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from loopax._src.base.errors import KernelError, Location
from loopax._src.frontend import classes, heap, items
from loopax._src.frontend.arrays import lazy, overlap
from loopax._src.frontend.context import Context, Listing
from loopax._src.frontend.items import Family, Field
from loopax._src.frontend.values import Access, Array, Pointer, Stack, Storage

_PUT_A_COPY = "Put in a copy, as in items.append(a.copy()) or self.a = a.copy()."


def _needed(cx: Context, *others: Any) -> list[Any]:
    """All that the variables which are read later lead to."""
    return list(heap.reached(cx, [*others, *(x for frame in cx.frames for x in frame.needed())]))


def _reads(values: Iterable[Any], storages: Sequence[Storage]) -> bool:
    return any(isinstance(x, Array) and overlap.may_be_same(x.storage, z) for x in values for z in storages)


def is_in(x: Any, columns: Sequence[Array]) -> bool:
    """Whether every array in `x` is a view of these columns."""
    return all(_reads([a], [z.storage for z in columns]) for a in classes.within(x) if isinstance(a, Array))


def handed_out(cx: Context, field: Field, row: Array, is_taken: bool) -> Array:
    if field.gives_views and not is_taken:
        return row
    copy = lazy.copy(cx, row)
    if not field.gives_views:
        cx.listings.copies.append((copy.storage, field))
    return copy


def put(cx: Context, field: Field, a: Array) -> None:
    if field.gives_views:
        _check_new(cx, a)
    if a.access.may_change:
        cx.listings.sources.append(Listing(a.storage, field, cx.b.location))


@contextmanager
def without(cx: Context, start: int) -> Iterator[None]:
    """Hides what the other arm of a branch has put in, from the `start`-th array on."""
    sources = cx.listings.sources
    hidden, sources[start:] = sources[start:], []
    try:
        yield
    finally:
        sources += hidden


def _check_new(cx: Context, a: Array) -> None:
    listings = cx.listings
    taken = [*listings.columns, *(x for x, _ in listings.copies), *(x.storage for x in listings.sources)]
    is_shared = _reads([a], taken) or a.storage.birth < cx.guesses.start  # then each turn puts it in
    if a.access != Access.MUTABLE or is_shared or _reads(_needed(cx), [a.storage]):
        raise KernelError(
            "The arrays in this container are written to, and Python would share this one with another name.",
            _PUT_A_COPY,
        )


def check_replacement(cx: Context, field: Field, columns: Sequence[Array], moved: Any = None) -> None:
    """Some places in these columns are about to hold other arrays."""
    if field.gives_views:
        values = _needed(cx, *(x for x in cx.pending if x is not moved))
        if _reads(values, [a.storage for a in columns]):
            raise KernelError(
                "This replaces an array in a container, while another name for it may still be needed.",
                "Give that name a copy, as in old = items[k].copy().",
            )


def _leads_to(family: Family, field: Field) -> bool:
    found = [family.root]
    for x in found:
        found += {link for own in x.fields.values() for link in items.links(own.type)} - set(found)
    return any(field in x.fields.values() for x in found)


def check_writes(cx: Context, written: Iterable[Storage], others: Iterable[Any] = (), since: int = 0) -> None:
    """Holds these writes against the arrays that were put in, from the `since`-th on."""
    listings = cx.listings
    written = set(written) if listings.copies or listings.sources else ()
    for storage, field in listings.copies:
        if not field.gives_views and any(overlap.may_be_same(storage, x) for x in written):
            items.revise(cx, field, gives_views=True)
    spoilt = [x for x in listings.sources[since:] if any(overlap.may_be_same(x.storage, z) for z in written)]
    values = _needed(cx, *cx.pending, *others) if spoilt else []
    for listing in spoilt:
        copies = [storage for storage, field in listings.copies if field is listing.field]
        is_held = any(isinstance(x, Stack | Pointer) and _leads_to(x.family, listing.field) for x in values)
        if is_held or _reads(values, copies):
            raise _changed(listing.location)


def _changed(where: Location | None) -> KernelError:
    return KernelError(
        "This array is written to after it is put into a container, where Python would show the change.",
        _PUT_A_COPY,
        where,
    )
