"""Python's containers and iterators, written in the kernel language and inlined as any kernel is."""
