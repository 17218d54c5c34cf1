"""Run a model on an episode, for the chunks that it predicts and the images that it sees."""

import numpy as np
import torch

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.commands.show.page import Predictions
from egopipe.data.store import Store, StoredEpisode
from egopipe.images import resize
from egopipe.layout import MODEL
from egopipe.plan.dag import Dag
from egopipe.policy import Policy
from egopipe.policy.inference import policy_of
from egopipe.policy.model_file import choose_from, read_model_file
from egopipe.policy.robot import PackedObservation
from egopipe.stages.evaluate.chunks import frames_ahead, sample_chunks, usable_frames
from egopipe.stages.evaluate.other_data import require_the_same_robot, seen_episodes
from egopipe.stages.train.run import use_threads
from egopipe.training.datasets import TrainingSet
from egopipe.training.world import choose_device


def predict(dag: Dag, run: str, name: str, store: Store, episode: StoredEpisode, count: int) -> Predictions:
    """Sample up to `count` chunks, evenly spread over the episode, as `evaluate` does."""
    use_threads(dag.threads)
    file, settings = dag.layout.run(run) / MODEL, dag.run(run)
    content = read_model_file(file)
    robots = [robot.name for robot in content.robots]
    if name not in robots and len(robots) > 1:
        raise InputError(
            f"{file} acts as {' or '.join(robots)}, and nothing says which of them {name} is. Show one of "
            "those datasets."
        )
    trained = choose_from(file, content, name if name in robots else None, None)
    policy = policy_of(trained, str(choose_device(settings.train.device)), seed=0)
    require_the_same_robot(trained, policy.cameras, name, store)
    console.notice(trained.describe())
    seen, is_known = seen_episodes(trained, dag, name)

    dataset = TrainingSet(store, trained.robot, 1, (), [episode.id])
    usable = usable_frames([dataset], episode)
    if not len(usable):
        raise InputError(f"Tracking is lost throughout episode {episode.id}. Choose another with --episode.")
    starts = usable[:: -(-len(usable) // count)]
    chunks = sample_chunks(policy, dataset, {episode.id: starts}, settings)
    history = "" if is_known else " as far as its file tells"
    return Predictions(
        about=f"The model of the run {run} {'trained' if episode.id in seen else 'did not train'} on this "
        f"episode or a copy of it{history}.",
        starts=chunks.frame,
        ahead=frames_ahead(policy.robot.space),
        chunks=chunks.predicted,
        valid=chunks.valid,
        views=_views(policy, episode, chunks.frame),
    )


def _views(policy: Policy, episode: StoredEpisode, frames: np.ndarray) -> dict[str, np.ndarray]:
    """Return the frames after the policy's own scaling and padding, as uint8 by camera."""
    stored = {
        name: torch.from_numpy(
            np.stack([resize(frame, *policy.robot.cameras[name]) for frame in episode.frames(name, frames)])
        )
        for name in policy.cameras
        if name in episode.cameras
    }
    packed = PackedObservation(policy.robot.name, stored, {}, torch.zeros(len(frames), 0), {})
    images = packed.unpack(policy.image_size).images
    return {name: (255 * each).round().byte().permute(0, 2, 3, 1).numpy() for name, each in images.items()}
