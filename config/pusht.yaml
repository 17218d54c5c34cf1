# Push-T from pixels: from the public recordings to a policy that is tried in the simulator.
#   pip install 'egopipe[sim]'
#   snakemake --cores 8 results/pusht/rollout.html --configfile config/pusht.yaml
datasets:
  pusht:
    # From https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip
    source: pusht/pusht_cchi_v7_replay.zarr
    state: ["state[0:2]"]  # the agent's position; the rest is the block's pose, which the policy must not see
    fps: 10
    actions: {horizon: 16, delta: "0-1"}
    stats: {per_step: true}
    holdout: 0.02

runs:
  pusht:
    datasets: {pusht: 1.0}
    # The demonstrations end short of success, so the policy should not learn to stop where they do.
    model: {name: compact, mask_padded_steps: true}
    normalization: zscore
    train: {steps: 3600, schedule: wsd, decay_share: 0.7}
    rollout: {env: pusht, episodes: 500, seed: 100000, execute: 8}
