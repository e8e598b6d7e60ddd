"""The first release's entry point for torch.compile."""

from attnrewrite.dynamo import backend

__all__ = ["backend"]
