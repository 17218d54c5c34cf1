# What learning from attempts is compared with. It adds to config/pusht.yaml:
#   egopipe rollout --run RUN --config config/pusht.yaml --config benchmarks/improving.yaml
# Then judge two of the models on the same seeds:
#   egopipe compare results/few_more/model.ckpt results/few_corrected/model.ckpt --out comparison
datasets:
  few: &few  # ten of Meta-World's difficult tasks
    source: "sim:metaworld?episodes=10&tasks=assembly,bin-picking,coffee-pull,disassemble,hammer,pick-place,push,push-back,shelf-place,soccer"
    images: {crop: [0.33, 0.23, 0.87, 0.76], size: 128}
    actions: {horizon: 32}
    holdout: 0
  more:  # 15 more of each task have about as many frames as few_corrected's takeovers, which its log counts.
    <<: *few
    source: "sim:metaworld?episodes=25&tasks=assembly,bin-picking,coffee-pull,disassemble,hammer,pick-place,push,push-back,shelf-place,soccer"

runs:
  pusht_longer:  # as many steps as pusht_improved, without the attempts
    datasets: pusht
    init_from: results/pusht/model.ckpt
    model: {name: compact, mask_padded_steps: true, input_noise: 0.007, shift: 0}
    normalization: zscore
    train: {steps: 12000, lr: 4e-3, warmup_steps: 20, schedule: wsd, decay_share: 0.7, freeze_batch_norm: true}
    rollout: &protocol {env: pusht, episodes: 500, seed: 100000, execute: 8}
  pusht_hpt_longer: &hpt  # as many steps as the next run, without the attempts
    datasets: pusht
    init_from: results/pusht_hpt/model.ckpt
    model: {name: hpt, size: tiny, noise_draws: 2, mask_padded_steps: true}
    normalization: zscore
    augment: {enabled: false}
    train: {steps: 2500, batch_size: 64, optimizer: muon, lr: 3e-3, schedule: wsd, decay_share: 0.7, final_lr_share: 0.0, warmup_steps: 50, ema: null, freeze_batch_norm: true}
    rollout: *protocol
  pusht_hpt_improved:
    <<: *hpt
    improve: {env: pusht, rounds: 1, episodes: 1000}

  few: &compact
    datasets: few
    model: {name: compact}
    rollout: {env: metaworld, episodes: 20}
  few_corrected:
    <<: *compact
    init_from: results/few/model.ckpt
    improve: {env: metaworld, rounds: 2, episodes: 10, expert: true}
    train: {steps: 2500, lr: 5e-3}
  few_more:
    <<: *compact
    datasets: more
    init_from: results/few/model.ckpt
    train: {steps: 5000, lr: 5e-3}
