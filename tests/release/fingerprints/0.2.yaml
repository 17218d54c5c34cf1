# With the entries of 0.1.yaml, the config behind 0.2.json. It uses the keys that 0.2 added.
datasets:
  edited:
    source: [inputs/recordings.hdf5, inputs/more.hdf5]
    state: [pose]
    action: [target]
    fps: 30
    recordings: {more: {true_fps: 60}}
    episodes: {exclude_failed: true, holdout: ["1"]}
    tasks: inputs/tasks.csv
    rename_cameras: {cam_high: top}
    turn_cameras: {top: 180}
    resample: 10
    action_steps: {"0-2": sum, "6": pick}
    rescale: [{episodes: [more], factor: 57.29578, state: "0-5"}]
  roles:
    source: sample:aloha_pen
    camera_roles: {cam_high: wrist, cam_left_wrist: scene}
    actions: {horizon: 16, delta: "0-1"}
    stats: {per_step: true}
    holdout: 0.02
  cups:
    source: hf://datasets/owner/cups
    actions: {convention: relative_pose, horizon: 16, stride: 3}

runs:
  compact:
    datasets: plain
    model: {name: compact}
  pusht:
    datasets: roles
    model: {name: compact, mask_padded_steps: true, channels: 16, time_alpha: 3, temperature: 0.8, frames: 2}
    normalization: zscore
    train: {steps: 1200, muon_iterations: 3, schedule: wsd, decay_share: 0.7, snapshot_every: 400}
    rollout: {env: pusht, episodes: 500, seed: 100000, execute: 8}
  late:
    datasets: roles
    init_from: results/pusht/model.ckpt
    model: {name: compact, max_delay: 4}
    train: {steps: 400, extends: [200]}
    rollout:
      env: "own_env:Own-v0"
      delay: 4
      chunking: trained
      max_steps: 50
      options: {width: 8}
      state: [x, y]
      cameras: {cam_high: pixels/front}
      fps: 50
      prompt: uncap the pen
  micro:
    datasets: roles
    model: {name: pi05, size: micro, standardize_images: true, state_in_prompt: false, mask_padded_dims: true}
    augment: {shift: 3, jitter_share: 0.5}
    train: {optimizer: muon, decay_steps: 40000, micro_batch: 8}
  poses:
    datasets: {cups: 1, edited: 2}
    model: {name: hpt, size: tiny, noise_draws: 2, max_delay: 2, mask_padded_steps: true}

abtests:
  success:
    run: pusht
    metric: success_rate
    seeds: 2
    both: {rollout.episodes: 300}
    b: {rollout.delay: 4}
  horizon:
    run: compact
    seeds: 1
    b: {datasets: roles}

sweeps:
  rates:
    run: compact
    grid: {train.lr: [1e-3, 4e-3], model.depth: [2]}
    shared: {train.steps: 100}
    seeds: [3, 5]
  scores:
    run: pusht
    grid: {rollout.execute: [4, 8]}
    seeds: 2
