# snakemake --profile profiles/slurm results/pi05/model.ckpt
# Needs the slurm extra. docs/cluster.md explains each part.
executor: slurm
jobs: 64
resources:
  gpu: 64  # in use at once. Each rule that can use a GPU asks for one; with 0, none does.

retries: 5  # each resumes from the last checkpoint or finished episode
rerun-incomplete: true
keep-going: true
slurm-requeue: true  # after a preemption or a failed node
slurm-status-command: squeue  # needs no accounting database
latency-wait: 60

# Sized for training, because --set-resources on the command line drops the whole of `set-resources` below.
default-resources:
  # slurm_account: my_lab
  # slurm_partition: batch
  nodes: 1
  cpus_per_gpu: 8
  mem_mb_per_cpu: 8000
  runtime: 1440  # minutes
  # Five minutes before the time limit, training is told to save and exit.
  slurm_extra: "'--signal=TERM@300 --open-mode=append'"

set-resources:
  convert_part: {mem_mb_per_cpu: 1000, runtime: 480}
  convert: {mem_mb_per_cpu: 1000, runtime: 480}
  dataset_report: {mem_mb_per_cpu: 8000, runtime: 30}
  normstats: {mem_mb_per_cpu: 4000, runtime: 120}
  train: {mem_mb_per_cpu: 8000, runtime: 1440}  # add `gpu: 8` or `gres: "gpu:8"` for eight ranks
  evaluate: {mem_mb_per_cpu: 8000, runtime: 120}
  rollout_check: {mem_mb_per_cpu: 4000, runtime: 30}
  rollout: {mem_mb_per_cpu: 8000, runtime: 240}
  attempts: {mem_mb_per_cpu: 8000, runtime: 480}
  improve: {mem_mb_per_cpu: 4000, runtime: 30}
  profile: {mem_mb_per_cpu: 8000, runtime: 60}
  abtest_trial: {mem_mb_per_cpu: 8000, runtime: 1440}
  abtest_measure: {mem_mb_per_cpu: 8000, runtime: 120}
  abtest: {mem_mb_per_cpu: 8000, runtime: 240}
  sweep_point: {mem_mb_per_cpu: 8000, runtime: 1440}
  sweep: {mem_mb_per_cpu: 8000, runtime: 30}

# The CPUs of a job without a GPU.
set-threads:
  convert_part: 16
  convert: 16
  dataset_report: 1
  normstats: 8
  train: 8
  evaluate: 8
  rollout_check: 2
  rollout: 8
  attempts: 8
  improve: 1
  profile: 8
  abtest_trial: 8
  abtest_measure: 8
  abtest: 8
  sweep_point: 8
  sweep: 1
