import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from egopipe.base.errors import InputError
from egopipe.models.hpt.settings import HptSettings
from egopipe.models.hpt.weights import load_weights
from tests.support.hpt import HUMAN, make_example, make_model

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "lift", "drop", "the", "pen"]


def with_weights(**settings):
    model = make_model(**settings)
    load_weights(model.settings, model)
    return model


def with_text(source, prompts):
    assets = HptSettings(text_encoder=str(source)).pretrained_parts().fetch_assets(prompts)
    return make_model([HUMAN], assets, text_encoder=str(source))


def act(model, *prompts):
    example = make_example(model, HUMAN, batch=len(prompts), prompts=prompts)
    return model.sample_actions(example.observation, example.draws["noise"])


def save_bert(folder, seed):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes)).eval()
    bert.save_pretrained(folder)
    transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return bert


def download(repository):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, "model.safetensors")
    except OSError:
        pytest.skip(f"{repository} cannot be downloaded")


@pytest.fixture
def resnet_file(tmp_path):
    import timm

    torch.manual_seed(5)
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.setting("runs.*.model.encoder_weights")
def test_every_camera_starts_from_its_own_copy_of_a_file(resnet_file):
    expected = {name: tensor for name, tensor in load_file(resnet_file).items() if not name.startswith("fc.")}
    for source in (resnet_file, resnet_file.parent):
        first, second = with_weights(encoder="test_resnet", encoder_weights=str(source)).encoders
        assert_close([dict(each.backbone.state_dict()) for each in (first, second)], [expected, expected])
        assert first.backbone.bn1.weight.data_ptr() != second.backbone.bn1.weight.data_ptr()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("bn1.weight"), "bn1.weight is missing"),
        (lambda tensors: tensors.update({"bn1.weight": torch.ones(1)}), "bn1.weight is .* another shape"),
        (lambda tensors: tensors.update({"layer5.weight": torch.ones(1)}), "layer5.weight is unexpected"),
    ],
)
def test_a_file_for_another_network_is_refused(resnet_file, change, message):
    tensors = load_file(resnet_file)
    change(tensors)
    save_file(tensors, resnet_file.with_name("other.safetensors"))
    with pytest.raises(InputError, match=f"other.safetensors.*{message}"):
        with_weights(encoder="test_resnet", encoder_weights=str(resnet_file.with_name("other.safetensors")))


def test_a_file_that_is_cut_short_is_refused(resnet_file):
    resnet_file.write_bytes(resnet_file.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"Cannot read .*model\.safetensors"):
        with_weights(encoder="test_resnet", encoder_weights=str(resnet_file))


@pytest.mark.setting("runs.*.model.pretrained")
def test_weights_that_cannot_be_fetched_are_an_error_unless_none_are_wanted(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="test_resnet could not be fetched"):
        with_weights(encoder="test_resnet")
    random = {"encoder": "test_resnet", "pretrained": False}
    assert_close(with_weights(**random).state_dict(), make_model(**random).state_dict())


@pytest.mark.setting("runs.*.model.text_encoder")
def test_prompts_are_encoded_once_and_served_without_the_encoder(tmp_path):
    bert = save_bert(tmp_path / "bert", seed=0)
    assert HptSettings().pretrained_parts().fetch_assets(["lift the pen"]) == {}
    model = with_text(tmp_path / "bert", ["lift the pen", "drop", "drop", "pen " * 200])
    expected = bert(torch.tensor([[2, 5, 7, 8, 3]])).last_hidden_state[0]
    assert_close(model.prompts.stored["lift the pen"], expected.bfloat16())
    assert [len(states) for states in model.prompts.stored.values()] == [3, 5, 128]

    shutil.rmtree(tmp_path / "bert")
    model.prepare_for_inference()
    assert not torch.allclose(act(model, "lift the pen"), act(model, "drop"), atol=1e-3)
    with pytest.raises(InputError, match=r"'lift the pin' is new.*Did you mean 'lift the pen'"):
        act(model, "lift the pin")


def test_labels_tell_the_training_prompts_apart_with_nothing_to_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    parts = HptSettings(size="tiny", text_encoder="labels").pretrained_parts()
    assert parts.input_files() == {}
    parts.download()
    model = with_text("labels", ["lift", "drop"])
    model.prepare_for_inference()
    assert not torch.allclose(act(model, "lift"), act(model, "drop"), atol=1e-3)
    assert torch.equal(act(model, "drop"), act(with_text("labels", ["add", "drop"]), "drop"))
    with pytest.raises(InputError, match=r"not trained on the prompt 'lifts'.*'lift'"):
        act(model, "lifts")
    with pytest.raises(InputError, match="exact words"):
        model.settings.check_prompt("lifts", ["lift", "drop"])


def test_a_new_prompt_needs_the_encoder_of_training(tmp_path):
    save_bert(tmp_path, seed=0)
    knows_it, model = with_text(tmp_path, ["lift", "drop"]), with_text(tmp_path, ["lift"])
    with pytest.raises(InputError, match="not trained on the prompt 'drop'"):
        act(model, "drop")
    model.prepare_for_inference()
    assert torch.equal(act(model, "drop"), act(knows_it, "drop"))

    save_bert(tmp_path, seed=1)
    model.prepare_for_inference()
    with pytest.raises(InputError, match="no longer the text encoder"):
        act(model, "drop")


def test_an_incomplete_text_encoder_is_refused(tmp_path):
    save_bert(tmp_path, seed=0)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match=r"no vocabulary|could not be loaded"):
        with_text(tmp_path, ["lift"])
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["embeddings.word_embeddings.weight"]
    save_file(tensors, tmp_path / "new.safetensors")
    (tmp_path / "new.safetensors").replace(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"no weights for embeddings\.word_embeddings"):
        with_text(tmp_path, ["lift"])


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install .egopipe\[text\]"):
        HptSettings(size="300m").pretrained_parts().fetch_assets(["lift"])


@pytest.mark.long
def test_the_published_resnet_computes_what_it_does_in_torchvision():
    from torchvision.models import resnet18
    from torchvision.transforms.v2.functional import normalize

    reference = resnet18().eval()
    reference.load_state_dict(load_file(download("timm/resnet18.a1_in1k")))
    encoder = with_weights(embodiments=[HUMAN], encoder="resnet18.a1_in1k").encoders[0].eval()
    frames = torch.rand(1, 3, 360, 640)
    features = torch.nn.Sequential(*list(reference.children())[:-2])(
        normalize(frames, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    )
    assert features.shape[-2:] == (12, 20)
    assert_close(encoder(frames), encoder.projection(features.flatten(2).mT), atol=1e-3, rtol=1e-3)


@pytest.mark.long
def test_a_published_text_encoder_loads_by_name():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    download(name)
    prompts = ["pick up the pen", "lift the pencil", "open the fridge"]
    model = with_text(name, prompts[:2])
    model.prepare_for_inference()
    pen, pencil, fridge = (model.prompts.batch([prompt])["text"][0].float().mean(dim=0) for prompt in prompts)
    assert torch.cosine_similarity(pen, pencil, dim=0) > torch.cosine_similarity(pen, fridge, dim=0) + 0.2
