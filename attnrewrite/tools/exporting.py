"""The first release's name for `attnrewrite.exporting`."""

from attnrewrite.exporting import ExportMismatch, check_export, export

__all__ = ["ExportMismatch", "check_export", "export"]
