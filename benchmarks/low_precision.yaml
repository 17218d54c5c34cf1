# What float8 and the 8-bit optimizer cost in quality, on Push-T. It adds to config/pusht.yaml:
#   egopipe abtest --name TEST --config config/pusht.yaml --config benchmarks/low_precision.yaml
# A CPU emulates float8, so only a GPU's step times mean anything.
runs:
  pi05_adamw:
    datasets: pusht_small
    model: {name: pi05, size: micro, standardize_images: true, state_in_prompt: false, time_alpha: 2.5, mask_padded_steps: true, mask_padded_dims: true}
    normalization: zscore
    augment: {shift: 3, crop_scale: [1, 1], brightness: 0, contrast: 0, saturation: 0}
    train: &recipe {steps: 20000, batch_size: 96, precision: bfloat16, lr: 2e-3, schedule: wsd, decay_share: 0.7, final_lr_share: 0.0, warmup_steps: 50, ema: null}
    rollout: &protocol {env: pusht, episodes: 300, seed: 100000, execute: 8}
  hpt_adamw:  # which learns the task far sooner, but has no layer for float8
    datasets: pusht
    model: {name: hpt, size: tiny, noise_draws: 2, mask_padded_steps: true}
    normalization: zscore
    augment: {enabled: false}
    train: {<<: *recipe, steps: 10000, batch_size: 64}
    rollout: *protocol

abtests:
  float8:
    run: pi05_adamw
    metric: score
    seeds: 5
    b: {train.precision: float8}
  eight_bits:
    run: hpt_adamw
    metric: score
    seeds: 5
    b: {train.optimizer: adamw8bit}
  both:
    run: pi05_adamw
    metric: score
    seeds: 5
    b: {train.precision: float8, train.optimizer: adamw8bit}
