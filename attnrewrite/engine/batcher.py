"""Continuous batching: tokens in, logits out."""

from attnrewrite.engine.jobs import Job, Scored, Stats, StepFailed

__all__ = ["Job", "Scored", "Stats", "StepFailed"]
