"""The steps around the policy when there is no folder that lists them, as with `--policy.model`."""

from typing import Any

from lerobot.processor import AddBatchDimensionProcessorStep, make_policy_processor_pipelines

from lerobot_policy_egopipe.configuration_egopipe import EgopipeConfig


def make_egopipe_pre_post_processors(config: EgopipeConfig, dataset_stats: Any = None) -> tuple[Any, Any]:
    """The model file has its own statistics, and egopipe applies them."""
    return make_policy_processor_pipelines(input_steps=[AddBatchDimensionProcessorStep()], output_steps=[])
