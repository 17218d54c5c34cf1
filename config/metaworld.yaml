# Meta-World's 50 tasks, done by one policy that is told which. Nothing is downloaded.
#   pip install 'egopipe[metaworld]'
#   snakemake --cores 8 results/mt50/rollout.html --configfile config/metaworld.yaml
datasets:
  mt50:
    # 50 successful demonstrations of each task, from the scripted experts.
    # For a few tasks: "sim:metaworld?tasks=push,hammer". For LeRobot's: lerobot/metaworld_mt50
    source: sim:metaworld
    images: {crop: [0.33, 0.23, 0.87, 0.76], size: 128}
    actions: {horizon: 32}
    holdout: 0.02

runs:
  mt50:
    datasets: {mt50: 1.0}
    # To follow rewordings, add the extra `text`, and `text_encoder: sentence-transformers/paraphrase-mpnet-base-v2`.
    model: {name: compact}
    train: {steps: 45000}  # about 15 passes over the frames
    rollout:
      env: metaworld
      episodes: 20  # of each task
      execute: 4  # some experts change direction every few steps, so the policy has to look often
