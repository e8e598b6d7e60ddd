"""Python runs this as it starts, so every process under the stand-in has values, in every thread."""

import os
import threading

if os.environ.get("TRITON_INTERPRET"):
    from tests.nullgpu.driver import record_graphs
    from tests.nullgpu.interpreter import interpret_for_a_card
    from tests.nullgpu.values import Values

    def run(thread, plain_run=threading.Thread.run):
        with Values():
            plain_run(thread)

    record_graphs()
    interpret_for_a_card()
    threading.Thread.run = run
    Values().__enter__()
