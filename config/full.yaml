# openpi's pen-uncap recipe: real recordings and the published pi0.5. It needs a network and GPUs.
#   snakemake --cores 8 results/pi05/model.ckpt --configfile config/full.yaml
# PaliGemma's tokenizer is gated: accept its licence and run `hf auth login`, or set model.tokenizer to a file.
datasets:
  aloha_pen:
    source: hf://datasets/physical-intelligence/aloha_pen_uncap_diverse
    cameras: [cam_high, cam_left_wrist, cam_right_wrist]
    task: uncap the pen
    images: {size: 224, codec: jpeg, quality: 95}
    actions: {horizon: 50, delta: "0-5,7-12", convention: aloha}
    holdout: 0.05

runs:
  pi05:
    datasets: {aloha_pen: 1.0}
    # On one 80 GB device this needs activation checkpointing. docs/pi05.md says what else fits where.
    model: {name: pi05, size: base, weights: lerobot/pi05_base, activation_checkpointing: true}
    # openpi normalizes with the base model's statistics. To do the same, name that file in `norm_stats`.
    train:
      steps: 20000
      batch_size: 64
      accumulate: 4
      lr: 2.5e-5
      warmup_steps: 1000
      final_lr_share: 0.34  # openpi stops two thirds of the way down a cosine that ends at a tenth
      seed: 42
      save_every: 1000
  hpt:
    datasets: {aloha_pen: 1.0}
    model: {name: hpt, size: default}
    train: {steps: 100000, batch_size: 32, lr: 1e-4, compile: {enabled: true}}
