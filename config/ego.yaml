# Do people's recordings make a robot better? Five demonstrations a task, alone and with 50 from people.
# The people are a stand-in: a simulated hand and headset in Meta-World. Nothing is downloaded.
#   pip install 'egopipe[metaworld]'
#   snakemake --cores 8 results/abtests/people/report.html --configfile config/ego.yaml
datasets:
  robot:
    source: sim:metaworld?episodes=5&tasks=hammer,shelf-place,coffee-pull,push
    images: {crop: [0.33, 0.23, 0.87, 0.76], size: 128}
    actions:
      convention: camera_frame
      relative: true
      horizon: 32
      step_size: 0.01  # this robot takes displacements, and an action of 1 is a centimetre
      extrinsics: {right: {at: [0.75, 0.075, 0.7], looks_at: [0, 0.685, 0.16]}}  # the middle of the crop
    holdout: 0
  stand_in_people:  # videos and poses in EgoDex's layout. Only people show the last two tasks.
    source: sim:metaworld?by=people&episodes=50&tasks=hammer,shelf-place,coffee-pull,push,coffee-push,drawer-open
    images: {size: 128}
    actions: {convention: egocentric, relative: true}
    holdout: 0

runs:
  with_people:
    datasets: {robot: 1, stand_in_people: 7}
    model: {name: compact}
    augment: {brightness: 0.3}  # people's light is seldom the robot's
    train: {steps: 6000}
    rollout: {env: metaworld, episodes: 20, execute: 4, max_steps: 200}

abtests:
  people:
    run: with_people
    metric: success_rate
    seeds: 3
    a: {datasets: robot}
