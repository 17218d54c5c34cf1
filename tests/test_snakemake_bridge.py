"""egopipe's rules as a good Snakemake workflow, with real Snakemake."""

import re

import pytest

from tests.support.projects import MODEL, Project, rules_in

MANIFEST = "results/data/coded/manifest.json"


def edit_snakefile(project, above="", below="", end=""):
    path = project.root / "Snakefile"
    text = re.sub(r"^include:.*$", lambda line: f"{above}\n{line[0]}\n{below}", path.read_text(), flags=re.M)
    path.write_text(text + end)


def test_every_rule_has_a_log_and_a_benchmark(project):
    lacking = "[rule.name for rule in workflow.rules if not (rule.log and rule.benchmark)]"
    edit_snakefile(project, end=f'print("Lacking:", {lacking})\n')
    assert "Lacking: ['all']" in project.snakemake("--dry-run")
    for stage in "data/coded/convert", "data/coded/normstats", "pi05/train":
        assert "so it runs now" in (project.root / f"results/{stage}.log").read_text()
        assert "max_rss" in (project.root / f"results/{stage}.benchmark.tsv").read_text()


@pytest.mark.setting("user")
@pytest.mark.parametrize("place", ["above", "below"])
def test_a_snakefiles_configfile_is_honoured_and_its_rules_get_the_user_section(project, place):
    project.edit("user.rate", "3e-4")
    (project.root / "mine.yaml").write_text("runs: {pi05: {train: {lr: 0.5, seed: 1}}}\nsamples: [a]\n")
    (project.root / "later.yaml").write_text("runs: {pi05: {train: {seed: 2}}}\nuser: {robot: left}\n")
    end = 'print("Mine:", config["user"]["robot"], float(config["user"]["rate"]), config["samples"])\n'
    edit_snakefile(project, **{place: 'configfile: "mine.yaml"'}, end=end)

    printed = project.snakemake("--dry-run", "--configfile", "later.yaml")
    assert "train pi05: train.lr: 0.001 -> 0.5; train.seed: 0 -> 2\n" in printed
    assert "Mine: left 0.0003 ['a']" in printed
    assert "does not read 'samples'" in printed


@pytest.mark.long
def test_forcerun_computes_again_and_keeps_the_earlier_result(project):
    (earlier,) = project.root.glob("results/data/coded/history/*/manifest.json")
    manifest = earlier.read_bytes()
    assert "Converting 4 of 4 episodes" in project.snakemake("--forcerun", "convert", target=MANIFEST)
    assert (earlier.parent.with_suffix(".earlier-1") / earlier.name).read_bytes() == manifest


@pytest.mark.parametrize(
    ("options", "started", "forced"),
    [
        (["--forcerun", "results/data/coded/norm_stats.json"], {"normstats", "train"}, ["normstats coded"]),
        (["--force"], {"train"}, ["train pi05"]),
        (
            ["--forceall"],
            {"convert", "normstats", "train"},
            ["convert coded", "normstats coded", "train pi05"],
        ),
    ],
)
def test_only_the_steps_that_snakemake_forces_are_forced(project, options, started, forced):
    printed = project.snakemake("--dry-run", "--printshellcmds", *options)
    assert rules_in(printed) == started
    assert re.findall(r"EGOPIPE_FORCE=([\w ]+)", printed) == forced


def test_a_run_waits_for_the_run_that_it_starts_from(project):
    project.edit("runs.pi05.init_from", "results/hpt/model.ckpt")
    assert re.findall(r"wildcards: run=(\w+)", project.snakemake("--dry-run")) == ["hpt", "pi05"]


@pytest.mark.long
def test_a_results_folder_may_have_braces_in_its_name(tmp_path):
    project, target = Project.create(tmp_path), "out{v2} {}/data/coded/manifest.json"
    project.edit("results", "out{v2} {}")
    project.snakemake(target=target)
    assert (project.root / target).is_file()
    assert "Nothing to be done" in project.snakemake(target=target)
    assert rules_in(project.snakemake("--dry-run", target="all")) == {"normstats", "train", "all"}


def test_snakemake_in_a_subfolder_does_not_train_the_sample(project):
    printed = project.snakemake("--directory", "recordings", target=MODEL, status=2)
    assert "lies inside the project" in printed


def test_a_file_that_arrives_while_its_job_waits_is_set_aside(project):
    project.edit("datasets.coded.images.size", 16)
    edit_snakefile(project, end=f'onstart:\n    Path("{MANIFEST}").write_text("from the cluster")\n')
    assert "That version is kept as" in project.snakemake(target=MANIFEST)
    (aside,) = project.root.glob("results/data/coded/manifest.*-*.json")
    assert aside.read_text() == "from the cluster"


def test_a_snakefiles_own_edit_of_the_config_is_not_ignored_in_silence(project):
    edit_snakefile(
        project, above='configfile: "config/config.yaml"\nconfig["runs"]["pi05"]["train"]["lr"] = 5'
    )
    printed = project.snakemake("--dry-run")
    assert re.findall(r"The Snakefile changes config\['(\w+)'\]", printed) == ["runs"]


def test_a_results_folder_that_is_a_file_is_explained(project):
    printed = project.snakemake("--config", "results=Snakefile", target="all", status=2)
    assert "Not a directory" in printed and "Traceback" not in printed


def test_a_run_waits_for_the_trial_that_it_starts_from(project):
    project.edit("abtests", {"t": {"run": "hpt", "seeds": 1, "b": {"train.lr": 0.5}}})
    project.edit("runs.pi05.init_from", "results/abtests/t/b/seed-0/model.ckpt")
    printed = project.snakemake("--dry-run")
    assert rules_in(printed) == {"abtest_trial", "train"}
    assert "waits for train abtests/t/b/seed-0" in printed
