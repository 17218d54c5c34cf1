"""Measure each variant of a run's training step, and write the profile."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import copy, write_json
from egopipe.base.machine import provenance
from egopipe.config.runs import RunConfig
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build
from egopipe.stages.profile import diagnosis
from egopipe.stages.profile.measuring import Variant, measure
from egopipe.stages.profile.report import write_profile_page
from egopipe.stages.train.run import settings_to_train, training_sets, use_threads
from egopipe.training.augment import Augmenter
from egopipe.training.compiling import require_compiler
from egopipe.training.memory import explaining_full_memory
from egopipe.training.trainer import Trainer
from egopipe.training.world import World, choose_device

PROFILE_FORMAT_VERSION = 1

# Whether augmentation is batched, and whether the model is compiled.
_VARIANTS = {
    "per-image": (False, False),
    "per-image, compiled": (False, True),
    "batched": (True, False),
    "compiled": (True, True),
}


def run_profile(dag: Dag, run: str, build: Build) -> None:
    result_file, page, trace = build.outputs
    settings = settings_to_train(dag, run)
    world = World(choose_device(settings.train.device))
    if settings.profile.max_launches and world.device.type != "cuda":
        raise InputError(
            f"runs.{run}.profile.max_launches cannot be checked on a CPU, which launches no kernels. "
            "Use max_ops."
        )
    use_threads(dag.threads)
    sets = training_sets(dag, run)
    own, names, skipped = _choose_variants(settings, world.device)
    console.notice(f"profile {run}: measuring the variants in turns: {'; '.join(names)}.")
    with tempfile.TemporaryDirectory() as scratch, console.silenced():
        ways = {name: _variant(settings, name, Path(scratch, f"{name}.json.gz")) for name in names}
        compiling = settings.train.compile.model_copy(
            update={"enabled": any(way.compiled for way in ways.values())}
        )
        trainer_settings = settings.model_copy(
            update={"train": settings.train.model_copy(update={"compile": compiling})}
        )
        with explaining_full_memory(settings, world):
            variants = measure(Trainer(trainer_settings, sets, world), ways, settings.profile)
        copy(ways[own].trace_file, trace)
    torch.compiler.reset()
    for name, metrics in variants.items():
        metrics["bound"] = diagnosis.bound(metrics)
        if metrics["compilation"]:
            eager = variants.get("batched" if name == "compiled" else "per-image")
            metrics["compilation"]["payback_step"] = eager and diagnosis.payback_step(metrics, eager)

    result: dict[str, Any] = {
        "format_version": PROFILE_FORMAT_VERSION,
        "run": run,
        "variant": own,
        "generated_data": any(dataset.robot.generated for dataset in sets),
        **variants[own],
        "advice": diagnosis.advice(own, variants, settings.train.steps),
        "broken_budgets": diagnosis.broken_budgets(variants[own], settings.profile),
        "variants": variants,
        "skipped_variants": skipped,
        "settings": settings.training_settings("profile"),
        "provenance": provenance(["torch"])
        | {"device": world.device_name, "threads": torch.get_num_threads()},
    }
    write_json(result_file, result)
    write_profile_page(page, result)


def _choose_variants(run: RunConfig, device: torch.device) -> tuple[str, list[str], dict[str, str]]:
    """Return the run's own variant, the variants to measure, and the reason for each that is left out."""
    (own,) = (
        name for name, way in _VARIANTS.items() if way == (run.augment.batched, run.train.compile.enabled)
    )
    names = [name for name in _VARIANTS if name == own or name in run.profile.variants]
    if "compiled" in names and not run.train.compile.enabled:
        try:
            require_compiler(device)
        except InputError as error:
            return own, names[:-1], {"compiled": str(error)}
    return own, names, {}


def _variant(run: RunConfig, name: str, trace_file: Path) -> Variant:
    batched, compiled = _VARIANTS[name]
    augmenter = Augmenter(run.augment.model_copy(update={"batched": batched}), compiled)
    return Variant(augmenter, compiled, trace_file)
