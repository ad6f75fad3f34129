"""What the benchmarks share. They read CPU time and memory from /proc, so they need Linux."""


class CannotMeasure(Exception):
    """A run went wrong, so there is no figure to give. A missed target is not this."""
