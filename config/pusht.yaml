# Push-T from pixels: from the public recordings to a policy that is tried in the simulator.
#   pip install 'egopipe[sim]'
#   snakemake --cores 8 results/pusht/rollout.html --configfile config/pusht.yaml
datasets:
  pusht: &recordings
    # From https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip
    source: pusht/pusht_cchi_v7_replay.zarr
    state: ["state[0:2]"]  # the agent's position; the rest is the block's pose, which the policy must not see
    fps: 10
    actions: {horizon: 16, delta: "0-1"}
    stats: {per_step: true}
    holdout: 0.02
  pusht_jpeg:
    <<: *recordings
    images: {codec: jpeg}
  pusht_small:  # at the size that pi0.5 micro reads
    <<: *recordings
    images: {size: 48}

runs:
  # The demonstrations end short of success. `mask_padded_steps` keeps a policy from learning to stop there.
  pusht: &compact
    datasets: {pusht: 1.0}
    model: {name: compact, mask_padded_steps: true}
    normalization: zscore
    train: {steps: 10000, schedule: wsd, decay_share: 0.7}
    rollout: &protocol {env: pusht, episodes: 500, seed: 100000, execute: 8}
  pusht_quick:  # a minute's training
    <<: *compact
    train: {steps: 1500, schedule: wsd, decay_share: 0.7}
  pusht_late:  # the same policy, trained on for chunks that arrive late
    <<: *compact
    init_from: results/pusht/model.ckpt
    model: {name: compact, mask_padded_steps: true, max_delay: 4}
    train: {steps: 400, lr: 2e-3, warmup_steps: 20, schedule: wsd, decay_share: 0.7}
    rollout: {<<: *protocol, delay: 4, chunking: trained, execute: null}
  pusht_improved:  # the same policy, trained on with its own attempts; see results/pusht_improved/improve.html
    <<: *compact
    init_from: results/pusht/model.ckpt
    # The last pushes must be exact to half a pixel, which shifted frames and the usual noise would blur.
    model: {name: compact, mask_padded_steps: true, input_noise: 0.007, shift: 0}
    improve: {env: pusht, rounds: 3, episodes: 500}
    train: {steps: 4000, lr: 4e-3, warmup_steps: 20, schedule: wsd, decay_share: 0.7}  # for each round
  pusht_hpt:
    datasets: {pusht: 1.0}
    model: {name: hpt, size: tiny, noise_draws: 2, mask_padded_steps: true}
    normalization: zscore
    augment: {enabled: false}
    train: &recipe
      steps: 2500
      batch_size: 64
      optimizer: muon
      lr: 4e-3
      schedule: wsd
      decay_share: 0.7
      final_lr_share: 0.0
      warmup_steps: 50
      ema: null
    rollout: *protocol
  pusht_pi05:
    datasets: {pusht_small: 1.0}
    model:
      name: pi05
      size: micro
      standardize_images: true  # or the white background drowns the agent and the block
      state_in_prompt: false
      time_alpha: 2.5
      mask_padded_steps: true
      mask_padded_dims: true  # or 30 of the 32 dimensions in the loss are padding
    normalization: zscore
    augment: {shift: 3, crop_scale: [1, 1], brightness: 0, contrast: 0, saturation: 0}
    train: {<<: *recipe, steps: 10000, batch_size: 96, lr: 8e-3, weight_decay: 0.1, muon_iterations: 2}
    rollout: *protocol

abtests:
  jpeg:  # Does a JPEG store cost success against the raw one?
    run: pusht
    metric: success_rate
    seeds: 3
    both: {train.steps: 3500, rollout.episodes: 300}
    b: {datasets: pusht_jpeg}
