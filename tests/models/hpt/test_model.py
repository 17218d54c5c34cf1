from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from egopipe.base.errors import InputError
from egopipe.models.hpt import layers
from egopipe.models.hpt.settings import HptSettings
from egopipe.models.interface import Embodiment
from tests.support.hpt import HUMAN, QWEN_TEXT, ROBOT, make_example, make_model

BOTH = (ROBOT, HUMAN)
PARTLY = {"left.wrist": [True, False, True], "front": [True] * 3}
MECKA = Embodiment("mecka", ("front",), state_dim=20, action_dim=18, horizon=100)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def loss(model, example):
    return model([example])[0][0]


def trained_by(model, embodiment):
    model.zero_grad()
    loss(model, make_example(model, embodiment)).sum().backward()
    return {name for name, parameter in model.named_parameters() if parameter.grad is not None}


def shared_parts(model):
    names = trained_by(model, ROBOT) & trained_by(model, HUMAN)
    return {name.partition(".")[0] for name in names}


@pytest.fixture(scope="module")
def largest():
    with torch.device("meta"):
        return make_model([MECKA], QWEN_TEXT, size="300m")


@pytest.mark.setting("runs.*.model.size")
@pytest.mark.parametrize(
    ("cameras", "width", "published"),
    [(("front", "left_wrist", "right_wrist"), 14, 55_685_006), (("front",), 12, 31_747_980)],
)
def test_the_default_size_has_the_parameters_of_egoverse(cameras, width, published):
    with torch.device("meta"):
        assert count(make_model([Embodiment("eva", cameras, width, width, 100)], size="default")) == published


def test_300m_has_the_parameters_of_egoverse(largest):
    assert count(largest) == 298_069_970
    assert count(largest.trunk.blocks) == 195_035_400
    assert count(largest.heads) == 74_215_538


def test_300m_reads_no_value_on_the_host_and_fused_kernels_accept_its_heads(largest, monkeypatch):
    calls, fused = [], layers.attention

    def spy(queries, *args, **options):
        calls.append((queries.shape[-1], options["mask"]))
        return fused(queries, *args, **options)

    monkeypatch.setattr(layers, "attention", spy)
    assert loss(largest, make_example(largest, MECKA, prompts=[""], side=64, device="meta")).shape == (3,)
    assert len(calls) == 3 + 23 + 2 * 6
    assert set(calls) == {(144, None), (88, None), (64, None)}


def test_masks_and_optimal_transport_read_no_value_on_the_host():
    model = make_model(BOTH, ot_weight=1, heads="shared", text_encoder="cached", stochastic_depth=0.1).to(
        "meta"
    )
    losses, spanning = model(
        [make_example(model, present=PARTLY, device="meta"), make_example(model, HUMAN, device="meta")]
    )
    (sum(losses).sum() + spanning).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_absent_frames_cost_nothing_in_the_encoder():
    model = make_model()

    def convolution_work(present):
        with FlopCounterMode(display=False) as counter:
            loss(model, make_example(model, present=present))
        return counter.get_flop_counts()["Global"][torch.ops.aten.convolution]

    assert convolution_work(PARTLY) * 6 == convolution_work(None) * 5


@pytest.mark.parametrize("encoder", ["tiny", "test_resnet", "test_vit"])
def test_a_camera_that_no_sample_has_gets_zero_gradients_and_keeps_its_statistics(encoder):
    model = make_model([HUMAN], encoder=encoder, pretrained=False)
    statistics = [buffer.clone() for buffer in model.buffers() if buffer.is_floating_point()]
    loss(model, make_example(model, HUMAN, present={})).sum().backward()
    assert not any(
        each.grad.any() for each in [*model.encoders.parameters(), *model.camera_stems.parameters()]
    )
    assert_close([buffer for buffer in model.buffers() if buffer.is_floating_point()], statistics)


@pytest.mark.parametrize("lacks", [{"cameras": ()}, {"state_dim": 0}, {"cameras": (), "state_dim": 0}])
def test_it_works_without_state_or_cameras_and_holds_no_idle_parameter(lacks):
    embodiment = replace(ROBOT, **lacks)
    model = make_model([embodiment])
    assert trained_by(model, embodiment) == dict(model.named_parameters()).keys()
    example = make_example(model, embodiment)
    assert model.sample_actions(example.observation, example.draws["noise"]).shape == example.actions.shape


@pytest.mark.setting("runs.*.model.encoder", "runs.*.model.image_size")
@pytest.mark.parametrize(
    ("encoder", "features"),
    [("tiny", 64), ("timm/resnetblur18", 512), ("test_vit", 64), ("test_convnext", 64)],
)
def test_a_model_built_on_meta_is_complete_once_loaded(encoder, features):
    settings = {"encoder": encoder, "pretrained": False, "image_size": 48, "text_encoder": "cached"}
    model = make_model([HUMAN], **settings).eval()
    with torch.device("meta"):
        loaded = make_model([HUMAN], model.assets(), **settings).eval()
    loaded.load_state_dict(model.state_dict(), assign=True)
    assert (loaded.image_size, loaded.encoders[0].projection.in_features) == (48, features)
    example = make_example(loaded, HUMAN, side=48)
    assert torch.equal(
        *(each.sample_actions(example.observation, example.draws["noise"]) for each in (model, loaded))
    )


@pytest.mark.setting("runs.*.model.heads", "runs.*.model.shared_cameras")
def test_what_embodiments_share():
    assert shared_parts(make_model(BOTH)) == {"trunk", "encoders", "camera_stems"}
    assert shared_parts(make_model(BOTH, shared_cameras=[])) == {"trunk"}
    assert shared_parts(make_model(BOTH, shared_cameras=[], heads="shared")) == {"trunk", "heads"}
    for named, camera in ((None, "front"), (["ego", "left.wrist"], "left.wrist")):
        robot, human = make_model(BOTH, shared_cameras=named).wirings.values()
        assert robot.camera_stems[camera] == human.camera_stems["ego"]
        assert len(set(robot.camera_stems.values())) == 2


@pytest.mark.parametrize(("heads", "noise_width"), [("separate", 3), ("shared", 4)])
def test_each_embodiment_gets_actions_of_its_own_shape(heads, noise_width):
    model = make_model(BOTH, heads=heads)
    assert (model.noise_shape(ROBOT.name), model.noise_shape(HUMAN.name)) == ((6, 4), (5, noise_width))
    examples = [make_example(model, ROBOT, batch=3), make_example(model, HUMAN, batch=2)]
    assert_close(model(examples)[0], [loss(model, example) for example in examples])
    for example in examples:
        assert (
            model.sample_actions(example.observation, example.draws["noise"]).shape == example.actions.shape
        )


@pytest.mark.setting("runs.*.model.action_slots")
def test_action_slots_place_a_narrow_action_in_the_shared_head():
    narrow = make_model(BOTH, heads="shared", action_slots={"human": [3, 0, 2]})
    wide_human = replace(HUMAN, action_dim=4)
    wide = make_model([ROBOT, wide_human], heads="shared")
    example = make_example(narrow, HUMAN)
    a, b, c = example.actions.unbind(-1)
    observation = replace(example.observation, context={})
    padded = replace(example, observation=observation, actions=torch.stack([b, 0 * a, c, a], dim=-1))
    assert_close(loss(narrow, example), loss(wide, padded))
    assert_close(
        narrow.sample_actions(example.observation, example.draws["noise"]),
        wide.sample_actions(observation, example.draws["noise"])[..., [3, 0, 2]],
    )


@pytest.mark.setting("runs.*.model.mask_padded_steps")
@pytest.mark.parametrize(("masked", "steps"), [(False, 6), (True, 4)])
def test_padded_steps_can_be_left_out_of_the_loss(masked, steps):
    model = make_model(mask_padded_steps=masked)
    torch.nn.init.zeros_(model.heads[0].action_out.weight)
    example = make_example(model)
    assert_close(
        loss(model, example), (example.draws["noise"] - example.actions)[:, :steps].square().mean(dim=(1, 2))
    )


@pytest.mark.setting("runs.*.model.dropout", "runs.*.model.stochastic_depth")
@pytest.mark.parametrize("key", ["dropout", "stochastic_depth"])
def test_dropout_acts_in_training_only(key):
    plain, model = make_model(), make_model(**{key: 0.5})
    example = make_example(model)
    assert not torch.allclose(loss(model, example), loss(plain, example))
    assert torch.equal(loss(model.eval(), example), loss(plain, example))


def test_stochastic_depth_skips_later_blocks_more_often_and_keeps_the_mean():
    trunk = make_model(stochastic_depth=0.2).trunk
    first, last = trunk._gates(5000)
    assert first.unique().tolist() == [1]
    assert last.unique().tolist() == [0, 1.25]
    assert last.mean() == pytest.approx(1, abs=0.02)
    tokens = torch.randn(2, 5, 64)
    for gate, expected in ((0.0, tokens), (1.0, trunk.blocks[0](tokens, None, None, None))):
        assert_close(trunk.blocks[0](tokens, None, torch.full((2, 2, 1, 1), gate), None), expected)


def test_bf16_autocast_gives_float32_results_close_to_float32():
    model = make_model(BOTH, ot_weight=1, text_encoder="cached")
    examples = [make_example(model, present=PARTLY), make_example(model, HUMAN)]

    def results():
        return model(examples), model.sample_actions(examples[0].observation, examples[0].draws["noise"])

    with torch.autocast("cpu", torch.bfloat16):
        rounded = results()
    assert_close(rounded, results(), rtol=0.05, atol=0.1)


@pytest.mark.long
def test_blocks_compile_whole_and_share_their_graphs():
    model = make_model(size="default", pretrained=False)
    example = make_example(model, present=PARTLY)
    graphs = []

    def record(graph, _):
        graphs.append(graph)
        return graph

    torch.manual_seed(0)
    expected = loss(model, example)
    torch.compiler.reset()
    for block in model.repeated_blocks():
        block.compile(backend=record, fullgraph=True)
    torch.manual_seed(0)
    assert_close(loss(model, example), expected)
    # The encoder at two batch sizes, the trunk's block and its shortened last one, and the head's block.
    assert len(graphs) == 5


@pytest.mark.parametrize(
    ("embodiments", "settings", "message"),
    [
        (BOTH, {"shared_cameras": ["frnt"]}, "Did you mean 'front'"),
        (BOTH, {"shared_cameras": ["front", "left.wrist"]}, "one per dataset"),
        (BOTH, {"heads": "shared", "action_slots": {"humans": [0, 1, 2]}}, "Did you mean 'human'"),
        (BOTH, {"heads": "shared", "action_slots": {"human": [0, 1, 1]}}, "3 different"),
        ([ROBOT], {"ot_weight": 0.7}, "only one"),
        ([ROBOT], {"encoder": "resnt18"}, "Did you mean 'resnet18'"),
        ([ROBOT], {"encoder": "resnet18.a1_in1"}, "Did you mean 'resnet18.a1_in1k'"),
        ([ROBOT], {"encoder": "test_vit", "image_size": None}, "Set model.image_size: 160"),
        ([ROBOT], {"text_encoder": "cached", "assets": {}}, "is missing"),
    ],
)
def test_mistakes_are_explained(embodiments, settings, message):
    with pytest.raises(InputError, match=message):
        make_model(embodiments, **settings)


def test_a_size_supplies_defaults_that_the_user_may_override():
    assert not HptSettings(size="tiny").pretrained
    assert HptSettings(size="tiny", encoder="resnet18").pretrained
    assert HptSettings(size="tiny", image_size=None).image_size is None
    assert HptSettings(size="300m").pretrained_parts().input_files() == {
        "text_encoder": "Qwen/Qwen3-Embedding-0.6B"
    }
    for size in ("tiny", "default", "300m"):
        assert HptSettings(**HptSettings(size=size).model_dump(mode="json")) == HptSettings(size=size)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": "tiny", "pretrained": True},
        {"pretrained": False, "encoder_weights": "a"},
        {"action_slots": {"a": [0]}},
    ],
)
def test_settings_that_could_have_no_effect_are_refused(settings):
    with pytest.raises(ValidationError):
        HptSettings(**settings)


@pytest.mark.gpu
@pytest.mark.parametrize("present", [None, {}, {"front": [True, False, True]}])
def test_300m_trains_on_fused_kernels_without_a_sync(present):
    model = make_model([MECKA], QWEN_TEXT, size="300m").cuda()
    example = make_example(model, MECKA, present=present, side=96, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            with torch.autocast("cuda", torch.bfloat16):
                losses = loss(model, example)
            losses.mean().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()
