# Runs offline on two CPU cores: a generated sample, and the true architectures at their tiny size.
# `egopipe reference` lists every key. config/full.yaml has real recordings and the published pi0.5.
datasets:
  aloha_pen:
    source: sample:aloha_pen  # or a path, or hf://datasets/owner/name[@revision]
    images: {size: 224, codec: jpeg, quality: 95}
    actions: {horizon: 50, delta: "0-5,7-12", convention: aloha}
    holdout: 0.1

runs:
  pi05:
    datasets: {aloha_pen: 1.0}
    model: {name: pi05, size: tiny}
    train: {steps: 300, batch_size: 16, lr: 1e-3, seed: 0, save_every: 100, clip: 1.0, compile: {enabled: false}}
  hpt:
    datasets: {aloha_pen: 1.0}
    model: {name: hpt, size: tiny}
    train: {steps: 400, batch_size: 16, lr: 1e-3, seed: 0, save_every: 100, clip: 1.0, compile: {enabled: false}}

abtests:  # a and b override the run, and b is judged against a
  augs:
    run: hpt
    seeds: 5
    both: {train.steps: 60, train.eval_every: 30}
    a: {augment.batched: false}
    b: {augment.batched: true}
  compile:
    run: hpt
    seeds: 3
    both: {train.steps: 40, train.eval_every: 20}
    a: {train.compile.enabled: false}
    b: {train.compile.enabled: true}
