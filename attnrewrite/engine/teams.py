"""OpenMP keeps a team of threads for each thread that has run a large op on the CPU."""

import ctypes
import sys

_SOFT_PAUSE = 1


def dismiss_own_team() -> None:
    """Ends the calling thread's team. It gets a new one when it next needs it.

    While the teams have more threads than there are processors, even idle ones, GNU OpenMP puts its threads to sleep
    after every op. A step has hundreds of ops, and waking the threads for each takes longer than many of them do.
    """
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "omp_pause_resource_all"):
        library.omp_pause_resource_all(_SOFT_PAUSE)
