"""Runs what an export would hold on the runtime's own cache, without the time that writing a file takes."""

from attnrewrite.backends.portable import PortableBackend as PortableBackend
