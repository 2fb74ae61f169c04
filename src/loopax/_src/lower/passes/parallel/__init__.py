"""Proves that the iterations of the user's loops are independent, and turns those loops into maps.

| File | Its job |
| --- | --- |
| `induction.py` | Computes from the counter the integers that step along with it |
| `nest.py` | Scans the program once |
| `polynomials.py`, `integers.py` | Describe its integers, and solve inequalities between them |
| `dependence.py`, `scratch.py` | Tell which accesses can meet, and which arrays an iteration could own |
| `updates.py`, `carries.py` | Recognise reductions |
| `guards.py` | Makes run-time tests |
| `plan.py`, `reasons.py`, `convert.py` | Decide for each loop, explain, and rewrite |

It runs before checks are removed, as the check of each subscript is what shows the axes of a flat buffer.
"""

from loopax._src.lower.passes.parallel.convert import find_maps, version_loops

__all__ = ["find_maps", "version_loops"]
