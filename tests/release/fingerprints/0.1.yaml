# The config behind 0.1.json. Nothing in it is downloaded or trained.
datasets:
  plain:
    source: sample:aloha_pen
  aloha:
    source: sample:aloha_pen
    images: {size: 224, codec: jpeg, quality: 90}
    actions: {horizon: 50, delta: "0-5,7-12", convention: aloha}
    holdout: 0.2
  raw:
    source: hf://datasets/owner/name@v1
    cameras: [cam_high, cam_left_wrist]
    task: uncap the pen
    trim_idle: true
    on_bad_episode: skip
    episodes: {exclude: ["3"]}
    images: {size: 64, codec: raw}
    actions: {horizon: 8, delta: "0-2"}
    stats: {fast: true, max_frames: 100, seed: 3}
  hands:
    source: inputs/recordings.hdf5
    state: [pose]
    action: [target]
    fps: 30
    color_order: bgr
    images: {size: null}
    actions: {horizon: 100, convention: egocentric, window: 45, stride: 3, rotation: 6d}
    stats: {per_step: true}

runs:
  pi05:
    datasets: plain
    model: {name: pi05}
  pi05_base:
    datasets: aloha
    model: {name: pi05, size: base, activation_checkpointing: true}
    train: {steps: 20000, batch_size: 64, accumulate: 4, warmup_steps: 1000, seed: 42, strategy: fsdp}
  lora:
    datasets: aloha
    model: {name: pi05, mode: lora, lora_rank: 4, weights: inputs/weights.safetensors, tokenizer: bytes}
    norm_stats: inputs/norm_stats.json
    train: {precision: bfloat16, compile: {enabled: true, mode: max-autotune}}
  slots:
    datasets: raw
    model: {name: pi05, mode: expert_only, cameras: {base: cam_high, left_wrist: cam_left_wrist}}
    init_from: inputs/model.ckpt
    normalization: zscore
    augment: {enabled: false}
  hpt:
    datasets: plain
    model: {name: hpt}
  mixed:
    datasets: {aloha: 3, hands: 1}
    model: {name: hpt, size: tiny, heads: shared, ot_weight: 0.7, shared_cameras: [cam_high]}
    augment: {rotation: 3, colour_only: [left], extra: [{name: GaussianBlur, args: {kernel_size: 5}}]}
    train: {steps: 10, lr: 1e-3, ema: 0.9, clip: null}
    evaluate: {samples: 16, seed: 1}
    profile: {variants: [batched], steps: 4, max_ops: 9000}

abtests:
  augs:
    run: hpt
    seeds: 2
    both: {train.steps: 60}
    a: {augment.batched: false}
    b: {augment.batched: true}
  data:
    run: pi05
    seeds: 1
    margin: 0.1
    max_step_ratio: 1.2
    rollouts: inputs/rollouts.csv
    b: {datasets: aloha, model.mode: lora}
