"""Features equal those of sentence-transformers and transformers, with tiny random weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint_helpers import TINY_MODEL_SIZES, WORDS, make_images, save_sentence_transformer
from safetensors.torch import load_file, save_file

from pretrain_lightning import InputError
from pretrain_lightning.data.features.backbone import Backbone
from pretrain_lightning.data.image.decoder import ImageDecoder

transformers = pytest.importorskip("transformers")
sentence_transformers = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXTS = [" ".join(WORDS[start : 2 * start]) for start in (5, 0, 12, 1, 5, 3)]
IMAGES = make_images(6, side=40)[0]
TEXT_CONFIG = {
    "vocab_size": 125,
    "hidden_size": 16,
    "max_position_embeddings": 20,
    **TINY_MODEL_SIZES,
}
VISION_CONFIG = {"hidden_size": 16, "image_size": 32, "patch_size": 8, **TINY_MODEL_SIZES}
DUAL_ENCODER_CONFIG = {
    "text_config": TEXT_CONFIG | {"eos_token_id": 3},
    "vision_config": VISION_CONFIG,
}
CONVNET_CONFIG = {"hidden_sizes": [8, 16], "depths": [1, 1]}

TEXT_MODELS = {
    "BertForMaskedLM": TEXT_CONFIG,
    "DistilBertModel": TEXT_CONFIG | {"hidden_dim": 16},
    "MPNetModel": TEXT_CONFIG,
    "RobertaModel": TEXT_CONFIG,
    "LlamaForCausalLM": TEXT_CONFIG,
    "GPT2Model": TEXT_CONFIG,
    "T5EncoderModel": {"vocab_size": 125, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1},
}
IMAGE_MODELS = {
    "BeitModel": VISION_CONFIG,
    "CLIPModel": DUAL_ENCODER_CONFIG | {"projection_dim": 12},
    "ConvNextModel": CONVNET_CONFIG | {"num_stages": 2},
    "Dinov2Model": VISION_CONFIG,
    "ResNetModel": CONVNET_CONFIG | {"embedding_size": 8},
    "SiglipModel": DUAL_ENCODER_CONFIG,
    "SwinModel": {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [2]},
    "ViTModel": VISION_CONFIG,
}
QUICK_MODELS = "BertForMaskedLM", "T5EncoderModel", "BeitModel", "CLIPModel", "ConvNextModel"


def mark_slow_models(names):
    return [
        pytest.param(name, marks=() if name in QUICK_MODELS else pytest.mark.slow) for name in names
    ]


def save_model(class_name, config):
    """Save a model in the directory `checkpoint`, with the processors that it needs."""
    cls = getattr(transformers, class_name)
    model = cls(cls.config_class(**config)).eval()
    model.save_pretrained("checkpoint")
    if class_name in TEXT_MODELS or "text_config" in config:
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
        tokenizer = transformers.BertTokenizer(
            vocab={token: index for index, token in enumerate(tokens)},
            model_input_names=["input_ids", "attention_mask"],
        )
        tokenizer.save_pretrained("checkpoint")
    if class_name not in TEXT_MODELS:
        transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(
            "checkpoint"
        )
    return model


def encode_texts(texts=TEXTS, prefix=None):
    return Backbone.from_name("./checkpoint", "text", "", prefix).compute_features(texts)


def encode_images():
    return Backbone.from_name("./checkpoint", "pictures", "").compute_features(
        IMAGES, ImageDecoder()
    )


def preprocess_images():
    processor = transformers.AutoImageProcessor.from_pretrained("checkpoint")
    return processor(IMAGES, return_tensors="pt")


def assert_close(actual, expected, atol=1e-5):
    np.testing.assert_allclose(actual, torch.as_tensor(expected).detach(), atol=atol)


def update_json(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


@pytest.mark.parametrize("class_name", mark_slow_models(TEXT_MODELS))
def test_text_model_matches_sentence_transformers(class_name):
    save_model(class_name, TEXT_MODELS[class_name])
    expected = sentence_transformers.SentenceTransformer("checkpoint", device="cpu").encode(TEXTS)
    assert_close(encode_texts(), expected)


PROMPT_OPTIONS = {"prompts": {"query": "jlx "}, "default_prompt_name": "query"}
SENTENCE_MODELS = {
    "cls": lambda: {"pooling": {"pooling_mode": "cls"}},
    "concatenated": lambda: {"pooling": {"pooling_mode": ["max", "weightedmean", "lasttoken"]}},
    "dense": lambda: {"modules": [modules.Dense(48, 8), modules.LayerNorm(8), modules.Normalize()]},
    "prompt": lambda: PROMPT_OPTIONS,
    "excluded prompt": lambda: PROMPT_OPTIONS | {"pooling": {"include_prompt": False}},
    "truncated": lambda: {"truncate_dim": 5},
}


@pytest.mark.parametrize("name", SENTENCE_MODELS)
def test_modules_match_sentence_transformers(bert, name):
    save_sentence_transformer(bert, "checkpoint", **SENTENCE_MODELS[name]())
    model = sentence_transformers.SentenceTransformer("checkpoint", device="cpu")
    assert_close(encode_texts(), model.encode(TEXTS))
    if "prompt" in name:
        assert_close(encode_texts(prefix="jkx jjx "), model.encode(TEXTS, prompt="jkx jjx "))
        assert_close(encode_texts(prefix=""), model.encode(TEXTS, prompt=""))


@pytest.mark.parametrize("class_name", ["CLIPModel", "SiglipModel"])
def test_text_of_a_dual_encoder_matches_its_feature_method(class_name):
    model = save_model(class_name, IMAGE_MODELS[class_name])
    IMAGES[0].save("image.png")
    texts = [*TEXTS, "image.png"]  # A text is never opened as a file.
    tokenizer = transformers.AutoTokenizer.from_pretrained("checkpoint")
    inputs = tokenizer(texts, padding="max_length", max_length=20, return_tensors="pt")
    assert_close(encode_texts(texts), model.get_text_features(**inputs).pooler_output)


@pytest.mark.parametrize("class_name", mark_slow_models(IMAGE_MODELS))
def test_image_model_matches_its_pooled_output(class_name):
    model = save_model(class_name, IMAGE_MODELS[class_name])
    output = getattr(model, "get_image_features", model)(**preprocess_images())
    assert_close(encode_images(), output.pooler_output.flatten(1))


@pytest.mark.parametrize("class_name", ["BitImageProcessor", "ConvNextImageProcessor"])
def test_images_are_not_cropped(class_name):
    model = save_model("ConvNextModel", IMAGE_MODELS["ConvNextModel"])
    processor = getattr(transformers, f"{class_name}Pil")(size={"shortest_edge": 32}, crop_size=32)
    processor.save_pretrained("checkpoint")
    images = [image.crop((0, 0, 40, 10 + index)) for index, image in enumerate(IMAGES)]
    resized = [image.resize((32, 32), processor.resample) for image in images]
    inputs = processor(resized, do_resize=False, return_tensors="pt")
    actual = Backbone.from_name("./checkpoint", "pictures", "").compute_features(
        images, ImageDecoder()
    )
    assert_close(actual, model(**inputs).pooler_output)


def test_images_match_the_modules_of_sentence_transformers():
    save_model("CLIPModel", IMAGE_MODELS["CLIPModel"])
    layers = [modules.Transformer("checkpoint"), modules.Dense(12, 4)]
    model = sentence_transformers.SentenceTransformer(modules=layers, device="cpu")
    Path("checkpoint").rename("source")
    model.save("checkpoint", create_model_card=False)
    assert_close(encode_images(), model.encode(IMAGES))


@pytest.mark.slow
def test_timm_model_matches_timm():
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=3).eval()
    Path("checkpoint").mkdir()
    timm.models.save_for_hf(model, "checkpoint", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    feature_maps = model.forward_features(torch.stack([transform(image) for image in IMAGES]))
    assert_close(encode_images(), model.forward_head(feature_maps, pre_logits=True))


def test_vit_mae_masks_no_patch_and_preserves_the_rng_state():
    model = save_model("ViTMAEModel", VISION_CONFIG)
    model.config.mask_ratio = 0.0
    expected = model(**preprocess_images()).last_hidden_state[:, 0]
    rng_state = torch.get_rng_state()
    assert_close(encode_images(), expected)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_pooler_without_stored_weights_is_not_used():
    model = save_model("ViTForImageClassification", VISION_CONFIG)
    assert_close(encode_images(), model.vit(**preprocess_images()).last_hidden_state[:, 0])


@pytest.mark.parametrize(
    "encode, key",
    [(encode_images, "visual_projection"), (encode_texts, "text_projection")],
    ids=["image", "text"],
)
def test_missing_projection_is_an_error(encode, key):
    save_model("CLIPModel", IMAGE_MODELS["CLIPModel"])
    weights = load_file("checkpoint/model.safetensors")
    del weights[f"{key}.weight"]
    save_file(weights, "checkpoint/model.safetensors")
    with pytest.raises(InputError, match=f"lacks the weights .*{key}"):
        encode()


def set_module_entry(**values):
    *entries, last_entry = json.loads(Path("checkpoint/modules.json").read_text())
    Path("checkpoint/modules.json").write_text(json.dumps([*entries, last_entry | values]))


def pickle_dense_weights():
    path = Path("checkpoint/2_Dense/model.safetensors")
    torch.save(load_file(path), path.with_name("pytorch_model.bin"))
    path.unlink()


UNSAFE_EDITS = {
    "custom.Dense": lambda: set_module_entry(type="custom.Dense"),
    "models.LSTM": lambda: set_module_entry(type="sentence_transformers.models.LSTM"),
    "subdirectory": lambda: set_module_entry(path="../outside"),
    "2_Dense/model.safetensors": pickle_dense_weights,
    "custom.Activation": lambda: update_json(
        "checkpoint/2_Dense/config.json", activation_function="custom.Activation"
    ),
    "adapter_model.bin": lambda: update_json(
        "checkpoint/config.json", transformers_weights="adapter_model.bin"
    ),
    "shard.bin": lambda: Path("checkpoint/model.safetensors.index.json").write_text(
        '{"weight_map": {"weight": "shard.bin"}}'
    ),
    "another checkpoint": lambda: update_json(
        "checkpoint/sentence_bert_config.json", tokenizer_name_or_path="./other"
    ),
    "PEFT": lambda: Path("checkpoint/adapter_config.json").write_text("{}"),
    "no modules.json": lambda: Path("checkpoint/modules.json").unlink(),
}


@pytest.mark.parametrize("message", UNSAFE_EDITS)
def test_unsafe_modules_are_rejected(bert, message, monkeypatch):
    save_sentence_transformer(bert, "checkpoint", modules=[modules.Dense(48, 8)])
    Path("checkpoint/custom.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend("checkpoint")
    UNSAFE_EDITS[message]()
    with pytest.raises(InputError, match=message):
        encode_texts()
    assert not Path("ran").exists()


def load_format_3_backbone(medium, **values):
    """Return the record of format 3, which has only the top-level files and no prefix."""
    backbone = Backbone.from_name("./checkpoint", medium, "")
    files = {name: digest for name, digest in backbone.files.items() if "/" not in name}
    record = {"name": "checkpoint", "folder": backbone.folder, "revision": None, "files": files}
    return Backbone.model_validate(record | {"medium": medium, "tokens": None} | values)


@pytest.mark.parametrize("pooling", ["mean", "first", "last"])
def test_text_backbone_of_format_3_ignores_modules_and_prompts(bert, pooling):
    save_sentence_transformer(bert, "checkpoint", modules=[modules.Dense(48, 8)], **PROMPT_OPTIONS)
    model = transformers.AutoModel.from_pretrained(bert)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    expected = 0
    for words, weight in ((WORDS[:8], 10 / 15), (WORDS[8:11], 5 / 15)):
        (states,) = model(**tokenizer(" ".join(words), return_tensors="pt")).last_hidden_state
        pooled = {"mean": states.mean(0), "first": states[0], "last": states[-1]}[pooling]
        expected += weight * pooled
    backbone = load_format_3_backbone("text", pooling=pooling, tokens=10)
    assert_close(backbone.compute_features([" ".join(WORDS[:11])])[0], expected)
    assert not Backbone.from_name("./checkpoint", "text", "").has_same_features(backbone)


@pytest.mark.parametrize("class_name", ["CLIPModel", "ConvNextModel"])
def test_image_backbone_of_format_3_pools_hidden_states(class_name):
    model = save_model(class_name, IMAGE_MODELS[class_name])
    processor = transformers.AutoImageProcessor.from_pretrained("checkpoint")
    inputs = processor([image.resize((32, 32)) for image in IMAGES], return_tensors="pt")
    states = getattr(model, "vision_model", model)(**inputs).last_hidden_state
    expected = states[:, 0] if class_name == "CLIPModel" else states.mean((2, 3))
    backbone = load_format_3_backbone("pictures", pooling="mean")
    assert_close(backbone.compute_features(IMAGES, ImageDecoder()), expected)


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_format_3_backbone_is_equivalent_only_if_pooling_matches(bert, pooling):
    save_sentence_transformer(bert, "checkpoint", modules=[modules.Normalize()])
    legacy_backbone = load_format_3_backbone("text", pooling=pooling)
    is_equivalent = Backbone.from_name("./checkpoint", "text", "").has_same_features(
        legacy_backbone
    )
    assert is_equivalent == (pooling == "mean")


def test_verification_rejects_added_config_and_ignores_added_metrics(bert):
    save_sentence_transformer(bert, "checkpoint")
    Path("checkpoint/config_sentence_transformers.json").unlink()
    backbone = Backbone.from_name("./checkpoint", "text", "")
    Path("checkpoint/eval_results.json").write_text("{}")
    assert backbone.fetch_verified_directory() == Path("checkpoint").absolute()
    Path("checkpoint/config_sentence_transformers.json").write_text(json.dumps(PROMPT_OPTIONS))
    with pytest.raises(InputError, match="config_sentence_transformers"):
        backbone.fetch_verified_directory()


def test_standalone_vision_encoder_includes_projection():
    model = save_model("CLIPVisionModelWithProjection", VISION_CONFIG | {"projection_dim": 12})
    assert_close(encode_images(), model(**preprocess_images()).image_embeds)


def test_pooler_that_auto_model_omits_is_loaded():
    model = save_model("Data2VecVisionForImageClassification", VISION_CONFIG)
    assert_close(encode_images(), model.base_model(**preprocess_images()).pooler_output)


def test_class_token_is_not_read_from_a_feature_map():
    model = save_model("CvtModel", {"embed_dim": [6, 6, 12], "depth": [1, 2, 3]})
    assert_close(encode_images(), model(**preprocess_images()).cls_token_value[:, 0])
