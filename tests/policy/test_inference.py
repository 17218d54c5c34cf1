"""What `Policy` shows a model and what it makes of the answer, against openpi's formulae."""

import numpy as np
import pytest
import torch
from PIL import Image

from egopipe import EgopipeError, InputError, load_policy
from egopipe.policy import Policy
from tests.support import plain_policy as plain
from tests.support.models import make_robot, random_noise, random_observation, write_model

JOINTS = [*range(6), *range(7, 13)]


class Echo(torch.nn.Module):
    """Keeps what it is shown, and answers with the noise."""

    image_size = 64

    def __init__(self, robot):
        super().__init__()
        self.robot = robot

    def cameras(self, embodiment):
        return tuple(self.robot.cameras)

    def noise_shape(self, embodiment):
        return self.robot.space.horizon, self.robot.space.model_action_dim

    def host_context(self, embodiment, prompts, state, present):
        self.prompts = prompts
        return {}

    def sample_actions(self, observation, noise):
        self.seen = observation
        return noise


def echoing(robot):
    model = Echo(robot)
    return Policy(model, robot, torch.device("cpu"), bfloat16=False, seed=0), model


def seen_image(image, stored=(48, 64)):
    """What the model sees of a camera's image, as levels (64, 64, 3)."""
    robot = make_robot(cameras={"top": stored})
    policy, model = echoing(robot)
    policy.infer(random_observation(robot) | {"images": {"top": image}})
    return 255 * model.seen.images["top"][0].permute(1, 2, 0).numpy()


def scene(height, width):
    """Slopes in two channels, and in the third stripes that only an antialiased filter turns grey."""
    rows, columns = np.mgrid[:height, :width]
    channels = [40 + 200 * rows / height, 40 + 200 * columns / width, 255 * (columns % 3 == 0)]
    return np.stack(channels, axis=-1).astype(np.uint8)


def pillow_letterbox(image, height, width):
    return plain.on_black_square(np.asarray(Image.fromarray(image).resize((width, height), Image.BILINEAR)))


@pytest.mark.parametrize("mode", ["quantile", "zscore", "minmax"])
@pytest.mark.parametrize("convention", ["none", "aloha"])
@pytest.mark.parametrize("per_step", [False, True])
def test_state_and_actions_follow_openpis_formulae(mode, convention, per_step):
    actions = {"horizon": 6, "delta": "0-5,7-12", "convention": convention}
    robot = make_robot(actions=actions, normalization=mode, per_step=per_step)
    policy, model = echoing(robot)
    observation, answer = random_observation(robot), random_noise((6, 14))

    found = policy.infer(observation, answer)["actions"]

    state = plain.aloha_state(observation["state"]) if convention == "aloha" else observation["state"]
    expected = plain.unnormalized(answer, vars(robot.stats.actions), mode)
    expected[:, JOINTS] += state[JOINTS]
    expected = plain.aloha_command(expected) if convention == "aloha" else expected
    shown = plain.normalized(state, vars(robot.stats.state), mode)
    np.testing.assert_allclose(model.seen.state[0], shown, atol=1e-5)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert found.dtype == np.float32


def test_a_camera_image_is_scaled_and_padded_as_pillow_does():
    image = scene(480, 640)
    difference = np.abs(seen_image(image) - pillow_letterbox(image, 48, 64))
    assert difference.mean() < 0.5
    assert difference[:, 1:-1].max() < 5  # the two filters continue an image past its edge differently


@pytest.mark.parametrize(
    "respell",
    [
        lambda image: image.transpose(2, 0, 1),
        lambda image: image / 255,
        lambda image: (image / 255).astype(np.float16).transpose(2, 0, 1),
        lambda image: (image / 255 * (1 + 1e-6)).astype(">f4"),
        lambda image: image.tolist(),
        lambda image: image[..., ::-1].copy()[..., ::-1],
        torch.from_numpy,
        plain.on_black_square,
        lambda image: plain.on_black_square(image).transpose(2, 0, 1),
    ],
)
def test_every_spelling_of_an_image_shows_the_same_pixels(respell):
    image = scene(96, 128)
    np.testing.assert_array_equal(seen_image(respell(image)), seen_image(image))


@pytest.mark.parametrize(("camera", "stored"), [((480, 640), (48, 64)), ((720, 1280), (13, 24))])
def test_a_clients_letterbox_is_not_padded_twice(camera, stored):
    image = scene(*camera)
    letterboxed = pillow_letterbox(image, camera[0] * 224 // camera[1], 224)
    assert np.abs(seen_image(letterboxed, stored) - seen_image(image, stored)).mean() < 2


def test_a_missing_wrist_camera_is_left_out_and_cam_low_is_ignored():
    robot = make_robot()
    policy, model = echoing(robot)
    observation = random_observation(robot)
    observation["images"]["cam_low"] = observation["images"].pop("cam_left_wrist")
    policy.infer(observation)
    assert list(model.seen.images) == ["cam_high", "cam_right_wrist"]


def test_the_only_task_is_the_default_prompt():
    policy, model = echoing(make_robot())
    observation = random_observation(policy.robot)
    for given, expected in (None, "uncap the pen"), (b"caf\xc3\xa9", "café"), (np.asarray("wait"), "wait"):
        policy.infer(observation | {"prompt": given})
        assert model.prompts == [expected]


def top(image):
    return {"images": {"cam_high": image}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"promt": "x"}, "Did you mean 'prompt'"),
        ({"prompt": None}, "no prompt.*2 tasks"),
        ({"prompt": 7}, "should be text"),
        ({"prompt": b"\xff"}, "not UTF-8"),
        ({"state": None}, "no state"),
        ({"state": np.ones(13)}, r"shape \(13,\)"),
        ({"state": np.ones((1, 14))}, r"shape \(1, 14\)"),
        ({"state": np.full(14, np.nan)}, "NaN or infinity"),
        ({"state": np.full(14, 1e300)}, "NaN or infinity"),
        ({"state": ["1"] * 14}, "not an array of numbers"),
        ({"state": [[1], [1, 2]]}, "not an array of numbers"),
        ({"images": []}, "should map camera names"),
        ({"images": {}}, "lacks the camera 'cam_high'"),
        ({"images": {"cam_hihg": 0}}, "Did you mean 'cam_high'"),
        (top(np.zeros((48, 64), np.uint8)), "Give RGB"),
        (top(np.zeros((48, 64, 4), np.uint8)), "Give RGB"),
        (top(np.zeros((0, 64, 3), np.uint8)), "Give RGB"),
        (top(np.full((48, 64, 3), np.nan)), "NaN"),
        (top(np.full((48, 64, 3), 200.0)), "floats from 0 to 1"),
        (top(np.full((48, 64, 3), -0.5)), "floats from 0 to 1"),
        (top(np.full((48, 64, 3), 4000, np.uint16)), "Give uint8"),
        (top(np.full((64, 64, 3), 99, np.uint8)), "48 high and 64 wide"),
    ],
)
def test_a_bad_observation_is_refused_with_its_cause(change, message):
    policy, _ = echoing(make_robot(tasks=["push", "pull"]))
    with pytest.raises(InputError, match=message):
        policy.infer(random_observation(policy.robot) | change)


def test_noise_of_another_shape_is_refused():
    policy, _ = echoing(make_robot())
    with pytest.raises(InputError, match=r"needs \(6, 14\)"):
        policy.infer(random_observation(policy.robot), np.zeros((6, 32)))


def test_actions_that_are_not_finite_are_withheld():
    policy, model = echoing(make_robot())
    model.sample_actions = lambda observation, noise: noise * np.nan
    with pytest.raises(EgopipeError, match="not finite"):
        policy.infer(random_observation(policy.robot))


@pytest.mark.parametrize("name", ["pi05", "hpt"])
def test_a_batch_equals_its_observations_one_by_one(name, tmp_path):
    policy = load_policy(write_model(tmp_path / "model.ckpt", name=name), device="cpu")
    observations = [random_observation(policy.robot, seed) for seed in range(3)]
    del observations[1]["images"]["cam_left_wrist"]
    observations[2]["prompt"] = "a prompt that is a good deal longer"
    noise = random_noise((3, *policy.noise_shape))
    alone = [policy.infer(*pair)["actions"] for pair in zip(observations, noise, strict=True)]
    np.testing.assert_allclose(policy.infer_batch(observations, noise), alone, rtol=1e-3, atol=1e-4)


def test_pi05_reads_the_prefix_once_for_all_sampling_steps(tmp_path):
    policy = load_policy(write_model(tmp_path / "model.ckpt", sampling_steps=4), device="cpu")
    calls = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(type(module))):
        policy.infer(random_observation(policy.robot))
    names = [each.__name__ for each in calls]
    assert [names.count(name) for name in ("VisionTower", "Prefix", "Expert")] == [1, 1, 4]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["pi05", "hpt"])
def test_a_gpu_gives_the_cpus_actions(name, tmp_path):
    file = write_model(tmp_path / "model.ckpt", name=name)
    observation = random_observation(make_robot())
    on_cpu, on_gpu = (load_policy(file, device=each).infer(observation) for each in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu["actions"], on_cpu["actions"], rtol=2e-2, atol=2e-2)
