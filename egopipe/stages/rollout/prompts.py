"""The text that a policy is given for each task."""

from collections.abc import Sequence

from egopipe.base.errors import InputError, suggest
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.registry import suite_of


class Prompts:
    """Chooses the settings' text, or else the task's instruction in the words that the model knows.

    `known` are the tasks of the model's recordings, and `needed` says that it has no default prompt.
    """

    def __init__(self, settings: RolloutSettings, known: Sequence[str], needed: bool) -> None:
        tasks = {task.name: task for task in suite_of(settings).tasks}
        if settings.prompt is not None and len(tasks) > 1:
            raise InputError(
                f"rollout.prompt would give {len(tasks)} tasks the same text. Give each its own in "
                "rollout.prompts, or choose one task in rollout.tasks."
            )
        given = settings.prompts or {}
        # Texts for tasks that do not run are allowed, so that one table serves any subset of a preset.
        is_preset = any(task.instruction for task in tasks.values())
        every = suite_of(settings.model_copy(update={"tasks": None})).tasks if is_preset else tasks.values()
        names = [task.name for task in every]
        for name in given:
            if name not in names:
                raise InputError(f"rollout.prompts: there is no task {name!r}. {suggest(name, names)}")

        # A model of one task is given that task's text, whatever the one environment calls it.
        self._needed, self._follows_environment = needed, needed or len(tasks) > 1
        self.fixed: dict[str, str] = {}  # by task, where the text is known before an episode begins
        for name, task in tasks.items():
            text = given.get(name, settings.prompt)
            if text is None and self._follows_environment:
                text = task.instruction_among(known)
            if text is not None:
                self.fixed[name] = text

    def of(self, task: str, instruction: str | None) -> str | None:
        """Return an episode's prompt, given its environment's instruction. None is the model's default."""
        prompt = self.fixed.get(task, instruction if self._follows_environment else None)
        if prompt is None and self._needed:
            raise InputError(
                f"The policy knows several tasks, and {task} gives no instruction. Write one in "
                "rollout.prompts."
            )
        return prompt
