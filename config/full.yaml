# openpi's recipe pi05_aloha_pen_uncap: real recordings and the published pi0.5. It needs a network and GPUs.
#   snakemake --cores 8 results/pi05/model.ckpt --configfile config/full.yaml
# Allow 360 GB of disk (an estimate): 71 for the recordings, 13 for their frames, 15 for the published weights,
# and up to 260 for checkpoints of 52 GB each and the model. docs/models.md lists what still differs from openpi.
datasets:
  aloha_pen:
    source: hf://datasets/physical-intelligence/aloha_pen_uncap_diverse
    cameras: [cam_high, cam_left_wrist, cam_right_wrist]
    task: uncap the pen
    images: {size: 224, codec: raw}
    actions: {horizon: 50, delta: "0-5,7-12", convention: aloha}
    holdout: 0  # openpi trains on every episode. A held-out loss and `evaluate` need a share, such as 0.05.

runs:
  pi05:
    datasets: {aloha_pen: 1.0}
    model: {name: pi05, size: base, weights: lerobot/pi05_base}
    # openpi normalizes with the base model's statistics, not the dataset's. To do the same, download
    # https://storage.googleapis.com/openpi-assets/checkpoints/pi05_base/assets/trossen/norm_stats.json and add:
    # norm_stats: norm_stats.json
    augment: {jitter_share: 0.5, brightness: 0.3, contrast: 0.4, saturation: 0, hue: 0.1}
    train:
      steps: 20000
      batch_size: 64
      micro_batch: 4  # as many passes as the devices need; docs/models.md says what fits where
      compile: {enabled: true}
      lr: 2.5e-5
      warmup_steps: 1000
      decay_steps: 30000  # so training stops two thirds of the way down the cosine
      final_lr_share: 0.1
      seed: 42
      save_every: 1000
  hpt:
    datasets: {aloha_pen: 1.0}
    model: {name: hpt, size: default}
    train: {steps: 100000, batch_size: 32, lr: 1e-4, compile: {enabled: true}}
