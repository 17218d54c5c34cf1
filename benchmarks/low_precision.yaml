# What float8 and the 8-bit optimizer cost in task success, for a small pi0.5 in Meta-World. Nothing is downloaded.
#   pip install 'egopipe[metaworld,torchao]'
#   egopipe abtest --name TEST --config benchmarks/low_precision.yaml
# A CPU emulates float8, so only a GPU's step times mean anything.
datasets:
  four_tasks:
    source: sim:metaworld?episodes=30&tasks=drawer-open,button-press,hammer,coffee-pull
    images: {crop: [0.33, 0.23, 0.87, 0.76], size: 48}
    actions: {horizon: 16}

runs:
  pi05_adamw:
    datasets: four_tasks
    model: {name: pi05, size: micro, standardize_images: true, state_in_prompt: false, time_alpha: 2.5, mask_padded_dims: true}
    normalization: zscore
    augment: {enabled: false}
    train: {steps: 2500, batch_size: 64, precision: bfloat16, lr: 2e-3, schedule: wsd, decay_share: 0.7, final_lr_share: 0.0, warmup_steps: 50, ema: null}
    rollout: {env: metaworld, episodes: 25, execute: 8, max_steps: 160}

abtests:
  both: &test
    run: pi05_adamw
    metric: success_rate
    seeds: 3
    b: {train.precision: float8, train.optimizer: adamw8bit}
  float8:
    <<: *test
    b: {train.precision: float8}
  eight_bits:
    <<: *test
    b: {train.optimizer: adamw8bit}
