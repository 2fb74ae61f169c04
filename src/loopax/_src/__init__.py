"""The implementation. Nothing in here is public."""

import sys

# The runtime calls POSIX functions, and assumes a POSIX system's calling convention.
if sys.platform == "win32":
    raise ImportError("loopax does not support Windows. Run it under WSL 2, which is Linux.")
