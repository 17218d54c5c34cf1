# Meta-World's 50 tasks, done by one policy that is told which. Nothing is downloaded.
#   pip install 'egopipe[metaworld]'
#   snakemake --cores 8 results/mt50/rollout.html --configfile config/metaworld.yaml
datasets:
  mt50:
    # 50 successful demonstrations of each task, from the scripted experts.
    # For a few tasks: "sim:metaworld?tasks=push,hammer". For LeRobot's: hf://datasets/lerobot/metaworld_mt50
    source: sim:metaworld
    images: {crop: [0.33, 0.23, 0.87, 0.76], size: 128}
    actions: {horizon: 32}
    holdout: 0.02

runs:
  mt50:
    datasets: {mt50: 1.0}
    # To follow rewordings, add `text_encoder: sentence-transformers/all-MiniLM-L6-v2`, and the extra `text`.
    model: {name: compact}
    train: {steps: 60000}  # about 20 passes over the frames
    rollout: {env: metaworld, episodes: 20}  # episodes of each task
