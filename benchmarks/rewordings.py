"""Count the rewordings in rewordings.yaml for which `compact` finds the right one of Meta-World's 50 tasks.

It needs the `text` extra, and downloads two text models. No trained policy is needed, since its weights take
no part in the choice. Given the result of a rollout on all the tasks, it also gives the score under these
rewordings: one that finds its task acts exactly as the instruction does, and any other counts as failing.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

import yaml

from egopipe.base.errors import InputError
from egopipe.models.compact.settings import CompactSettings
from egopipe.models.compact.tasks import Tasks
from egopipe.sim.metaworld_tasks import TASKS

INSTRUCTIONS = {name: text for tier in TASKS.values() for name, (text, _) in tier.items()}


def chosen_tasks(encoder: str) -> dict[str, str | None]:
    """Return the name of the task that each task's rewording is taken for, or None if it is refused."""
    settings, names = CompactSettings(text_encoder=encoder), list(INSTRUCTIONS)
    tasks = Tasks(settings, settings.pretrained_parts().fetch_assets(list(INSTRUCTIONS.values())))
    tasks.allow_rewordings()
    chosen: dict[str, str | None] = {}
    for name, text in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text()).items():
        try:
            chosen[name] = names[tasks.row(text)]
        except InputError as refusal:
            print(f"{name}: {refusal}")
            chosen[name] = None
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="sentence-transformers/paraphrase-mpnet-base-v2")
    parser.add_argument("--rollout", type=Path, help="such as results/mt50/rollout.json")
    options = parser.parse_args()

    chosen = chosen_tasks(options.encoder)
    right = {name for name, task in chosen.items() if task == name}
    wrong = {name: task for name, task in chosen.items() if task not in (name, None)}
    for name, task in wrong.items():
        print(f"{name} is taken for {task}.")
    print(f"{len(right)} right, {len(wrong)} wrong, {len(chosen) - len(right) - len(wrong)} refused.")
    if options.rollout:
        result = json.loads(options.rollout.read_text())
        rates = {name: result["tasks"][name]["success_rate"] if name in right else 0 for name in INSTRUCTIONS}
        reworded = fmean(fmean(rates[name] for name in tier) for tier in TASKS.values())
        print(f"Mean of the tiers: {reworded:.1%} reworded, against {result['tier_mean']:.1%}.")


if __name__ == "__main__":
    main()
