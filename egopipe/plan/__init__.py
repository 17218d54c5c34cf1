"""What each stage depends on, and the finished work that it need not repeat."""

from egopipe.plan.core import SAMPLE_VERSION, VERSIONS, Plan

__all__ = ["SAMPLE_VERSION", "VERSIONS", "Plan"]
