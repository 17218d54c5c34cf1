# The table of contents. A project made by `egopipe init` includes this file from the installed package.
from snakemake.utils import min_version

min_version("9.27")


include: "rules/common.smk"
include: "rules/data.smk"
include: "rules/train.smk"
include: "rules/evaluate.smk"
include: "rules/rollout.smk"
include: "rules/profile.smk"
include: "rules/abtest.smk"
include: "rules/sweep.smk"


for _rule in workflow.rules:
    ask_through_gres(_rule)
