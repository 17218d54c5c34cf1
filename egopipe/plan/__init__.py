"""What each stage depends on, and the finished work that it need not repeat."""

from egopipe.plan.core import SAMPLE_VERSION, Plan

__all__ = ["SAMPLE_VERSION", "Plan"]
