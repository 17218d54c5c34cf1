# Includes every file in rules/. A project made by `egopipe init` includes this file from the installed package.
from snakemake.utils import min_version

from egopipe.layout import packaged_project

min_version("9.27")


include: "rules/common.smk"


for _file in sorted(packaged_project().glob("workflow/rules/*.smk")):
    if _file.name != "common.smk":

        include: f"rules/{_file.name}"


pipeline.snakemake.prefer_gres()
