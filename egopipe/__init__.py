"""From robot and egocentric recordings to a trained policy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = [
    "ActionPrefix",
    "Capabilities",
    "ClipLoader",
    "DevicePrefetcher",
    "EgopipeError",
    "Embodiment",
    "Environment",
    "Example",
    "Export",
    "Exporter",
    "FlowModel",
    "FlowSettings",
    "Footage",
    "Format",
    "GymEnvironment",
    "InputError",
    "LeRobotView",
    "ModelSettings",
    "Observation",
    "PolicyModel",
    "Pretrained",
    "Project",
    "Setup",
    "Source",
    "Suite",
    "Table",
    "Task",
    "TokenLoader",
    "Transition",
    "View",
    "Window",
    "WindowLoader",
    "load_policy",
    "open_store",
    "stopping",
]

if TYPE_CHECKING:
    from egopipe.base.errors import EgopipeError, InputError
    from egopipe.config.findings import stopping
    from egopipe.config.model_contract import Capabilities, Exporter, Pretrained, Window
    from egopipe.config.models import ModelSettings
    from egopipe.data.loaders.clips import ClipLoader
    from egopipe.data.loaders.lerobot_view import LeRobotView
    from egopipe.data.loaders.prefetch import DevicePrefetcher
    from egopipe.data.loaders.tokens import TokenLoader
    from egopipe.data.loaders.windows import WindowLoader
    from egopipe.data.sources.episode import Footage, Source, Table
    from egopipe.data.sources.registry import Format
    from egopipe.data.store import open_store
    from egopipe.models.flow import FlowModel
    from egopipe.models.flow_settings import FlowSettings
    from egopipe.models.interface import ActionPrefix, Embodiment, Example, Export, Observation, PolicyModel
    from egopipe.notebook import Project
    from egopipe.policy import load_policy
    from egopipe.sim.gym import GymEnvironment
    from egopipe.sim.suite import Environment, Setup, Suite, Task, Transition, View

# Imported on first use, so that the Snakefile and `--help` pay for neither torch nor NumPy.
_MODULE_OF = {
    "ActionPrefix": "models.interface",
    "Capabilities": "config.model_contract",
    "ClipLoader": "data.loaders.clips",
    "DevicePrefetcher": "data.loaders.prefetch",
    "EgopipeError": "base.errors",
    "Embodiment": "models.interface",
    "Environment": "sim.suite",
    "Example": "models.interface",
    "Export": "models.interface",
    "Exporter": "config.model_contract",
    "FlowModel": "models.flow",
    "FlowSettings": "models.flow_settings",
    "Footage": "data.sources.episode",
    "Format": "data.sources.registry",
    "GymEnvironment": "sim.gym",
    "InputError": "base.errors",
    "LeRobotView": "data.loaders.lerobot_view",
    "ModelSettings": "config.models",
    "Observation": "models.interface",
    "PolicyModel": "models.interface",
    "Pretrained": "config.model_contract",
    "Project": "notebook",
    "Setup": "sim.suite",
    "Source": "data.sources.episode",
    "Suite": "sim.suite",
    "Table": "data.sources.episode",
    "Task": "sim.suite",
    "TokenLoader": "data.loaders.tokens",
    "Transition": "sim.suite",
    "View": "sim.suite",
    "Window": "config.model_contract",
    "WindowLoader": "data.loaders.windows",
    "load_policy": "policy",
    "open_store": "data.store",
    "stopping": "config.findings",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'egopipe' has no attribute {name!r}")
    return getattr(import_module(f"egopipe.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
