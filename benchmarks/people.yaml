# What co-training with the stand-in for people is compared with, on starts that config/ego.yaml's test does not use.
# `fine_tuned` plays only the robot's four tasks, so compare the runs on those. This adds to that file:
#   egopipe rollout --run RUN --config config/ego.yaml --config benchmarks/people.yaml
runs:
  co_trained: &co_trained
    datasets: {robot: 1, stand_in_people: 7}
    model: {name: compact}
    augment: {brightness: 0.3}
    train: {steps: 6000}
    rollout: {env: metaworld, episodes: 30, seed: 5000, execute: 4, max_steps: 160}
  transported:
    <<: *co_trained
    model: {name: compact, ot_weight: 0.7}
  pretrained:  # one sample in a batch is the robot's, so that people's moves become its commands
    <<: *co_trained
    datasets: {robot: 1, stand_in_people: 63}
    train: {steps: 5000}
  fine_tuned:
    <<: *co_trained
    datasets: robot
    init_from: results/pretrained/model.ckpt
    train: {steps: 1000, lr: 2e-3}
