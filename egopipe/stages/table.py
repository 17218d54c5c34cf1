"""The table of stages. Commands, Snakemake, `status`, `clean`, `runs`, sweeps and the site read it.

A row names its functions as "module:function", so importing the table imports no stage.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from egopipe.layout import CHECKPOINTS, EPISODES, EXTENSION, MANIFEST, METRICS, MODEL, NORM_STATS, REPORT
from egopipe.plan.stage import Stage

if TYPE_CHECKING:
    from egopipe.config.loading import LoadedConfig
    from egopipe.plan.dag import Dag

STAGES = {
    "convert": Stage(
        plan="egopipe.stages.convert.step:conversion",
        heading="datasets",
        command="egopipe.stages.convert.command:convert",
        rule="convert",
        outputs=(MANIFEST,),
        title="Conversion",
        verdict="egopipe.stages.convert.verdict:verdict",
    ),
    "report": Stage(
        plan="egopipe.stages.convert.step:dataset_report",
        heading="datasets",
        rule="dataset_report",
        outputs=(REPORT,),
        title="Dataset",
    ),
    "normstats": Stage(
        plan="egopipe.stages.normstats.step:statistics",
        heading="datasets",
        command="egopipe.stages.normstats.command:normstats",
        rule="normstats",
        outputs=(NORM_STATS,),
        title="Normalization",
    ),
    "train": Stage(
        plan="egopipe.stages.train.step:training",
        heading="runs",
        command="egopipe.stages.train.command:train",
        rule="train",
        outputs=(MODEL, METRICS, REPORT),
        title="Training",
        scraps=(
            METRICS,
            "training.json",
            ".running.lock",
            f"{CHECKPOINTS}/step-*/index.json",
            f"{CHECKPOINTS}/step-*/rank*.safetensors",
            f"{EXTENSION}/step-*/index.json",
            f"{EXTENSION}/step-*/rank*.safetensors",
            "tensorboard/events.out.tfevents.*",
            "wandb/**/*",
        ),
    ),
    "evaluate": Stage(
        plan="egopipe.stages.evaluate.step:evaluation",
        heading="runs",
        command="egopipe.stages.evaluate.command:evaluate",
        rule="evaluate",
        outputs=("eval.json", "eval.html"),
        metrics="egopipe.stages.evaluate.step:metrics",
        title="Evaluation",
        verdict="egopipe.stages.evaluate.verdict:verdict",
    ),
    "rollout": Stage(
        plan="egopipe.stages.rollout.step:of_run",
        heading="runs",
        section="rollout",
        command="egopipe.stages.rollout.command:rollout",
        rule="rollout",
        outputs=("rollout.json", "rollout.html"),
        metrics="egopipe.stages.rollout.step:metrics",
        verdict="egopipe.stages.rollout.verdict:verdict",
    ),
    "attempts": Stage(
        plan="egopipe.stages.improve.step:attempts",
        rule="attempts",
        outputs=("attempts.json",),
        scraps=(f"attempts/{MANIFEST}", f"attempts/{EPISODES}/**/*"),
    ),
    "improve": Stage(
        plan="egopipe.stages.improve.step:by_round",
        heading="runs",
        section="improve",
        command="egopipe.stages.improve.command:improve",
        rule="improve",
        outputs=("improve.json", "improve.html"),
        title="Rounds",
        verdict="egopipe.stages.improve.verdict:verdict",
    ),
    "profile": Stage(
        plan="egopipe.stages.profile.step:profiling",
        heading="runs",
        command="egopipe.stages.profile.command:profile",
        rule="profile",
        outputs=("profile.json", "profile.html", "profile.trace.json.gz"),
    ),
    "trial": Stage(
        plan="egopipe.stages.compare.trials:trial",
        rule="abtest_trial",
        outputs=("trial.json",),
    ),
    "measure": Stage(
        plan="egopipe.stages.compare.abtest.step:measurement",
        rule="abtest_measure",
        outputs=("measurements.json",),
    ),
    "abtest": Stage(
        plan="egopipe.stages.compare.abtest.step:comparison",
        heading="abtests",
        trials="egopipe.stages.compare.abtest.trials:AbTest",
        command="egopipe.stages.compare.abtest.command:abtest",
        rule="abtest",
        outputs=("result.json", REPORT, "seeds.csv"),
        title="A/B test",
        verdict="egopipe.stages.compare.abtest.summary:verdict_of",
    ),
    "point": Stage(
        plan="egopipe.stages.compare.trials:trial",
        rule="sweep_point",
        outputs=("point.json",),
    ),
    "sweep": Stage(
        plan="egopipe.stages.compare.sweep.step:comparison",
        heading="sweeps",
        trials="egopipe.stages.compare.sweep.trials:Sweep",
        command="egopipe.stages.compare.sweep.command:sweep",
        rule="sweep",
        outputs=("result.json", REPORT, "runs.csv"),
        verdict="egopipe.stages.compare.sweep.report:verdict_of",
    ),
}


def open_dag(loaded: "LoadedConfig", threads: int | None = None, forced: Iterable[str] = ()) -> "Dag":
    """Return the DAG of a config. `forced` holds the labels of the steps to compute again."""
    from egopipe.plan.dag import Dag

    return Dag(loaded, STAGES, threads, forced)
