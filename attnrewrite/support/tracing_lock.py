"""torch.export and torch.compile set process-wide flags while they trace, so only one thread may trace at a time."""

import threading

TRACING = threading.RLock()
