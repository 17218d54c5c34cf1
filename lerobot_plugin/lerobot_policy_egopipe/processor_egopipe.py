"""The processors around the policy when no folder lists them, as with `--policy.model`."""

from typing import Any

from lerobot.processor import AddBatchDimensionProcessorStep, make_policy_processor_pipelines

from lerobot_policy_egopipe.configuration_egopipe import EgopipeConfig


def make_egopipe_pre_post_processors(config: EgopipeConfig, dataset_stats: Any = None) -> tuple[Any, Any]:
    """Return processors that only add a batch axis, since egopipe does its own normalization."""
    return make_policy_processor_pipelines(input_steps=[AddBatchDimensionProcessorStep()], output_steps=[])
