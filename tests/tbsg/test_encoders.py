"""Encoders against open_clip and timm. With TBSG_REAL_ENCODERS=1, also the real ones, which are a 2 GB download."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from open_clip.tokenizer import basic_clean, canonicalize_text
from open_clip.transformer import TextTransformer
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, processors, trainers

from tbsg import Retriever, TbsgError
from tbsg.config import TRAINING_FREE, TextConfig
from tbsg.encoders import names, towers, vocabularies
from tbsg.encoders.image_towers import SiglipImage
from tbsg.encoders.text_sources import Text, _load_text, load_text
from tbsg.encoders.text_towers import SiglipText
from tbsg_calibration import generated
from tbsg_export import encoders
from tbsg_export.assemble import export
from tbsg_export.source import Source
from tbsg_runtime.bundles import built_in
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.core.encoder import BUILT_IN, CLIP, SIGLIP2
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.encoders.tokeniser import Tokeniser
from tbsg_runtime.io.features import FeatureFile, check_rows, read_features, write_features
from tbsg_runtime.io.hub import limit_wait
from tbsg_runtime.io.video.frames import Frames
from tests.helpers import TEXT, WIDE_TEXT, as_options, write_data
from tests.videos import write_scenes

SENTENCES = ["Go!", "A person opens the_door.", "cafÃ© № 5, 走る 🙂", "door " * 62]
SECOND = TimeBase(step_s=1)
LAION = "ViT-B-32/laion2b_s34b_b79k"


def unit(x):
    return torch.nn.functional.normalize(x).detach().numpy()


def as_input(pixels, mean, spread):
    return ((torch.as_tensor(pixels) / 255 - torch.tensor(mean)) / torch.tensor(spread)).permute(0, 3, 1, 2)


def shaken(network):
    """Biases of zero and norms of one would hide mistakes."""
    torch.manual_seed(1)
    for name, parameter in network.named_parameters():
        if parameter.ndim == 1 or "latent" in name or "attn_pool" in name:
            parameter.data += torch.randn_like(parameter) / 5
    return network.eval()


@pytest.mark.parametrize("encoder", BUILT_IN.values(), ids=BUILT_IN)
def test_the_built_in_records_are_what_open_clip_says(encoder, monkeypatch):
    monkeypatch.setattr(names, "built_in", lambda _: None)
    monkeypatch.setattr(names, "usual_name", str)
    assert names.published.__wrapped__(encoder.name).shares_space(encoder)
    hub = open_clip.get_pretrained_cfg(*encoder.name.split("/"))["hf_hub"]
    assert hub.rstrip("/") == towers.REPOSITORIES[encoder.name]


def test_siglips_towers_equal_timms_and_open_clips():
    small = SIGLIP2.model_copy(update={"width": 128})
    network, pixels = shaken(towers.random_image_network(small)), generated.pictures(224, 3, 0)
    found = SiglipImage(network.state_dict())(torch.from_numpy(pixels))
    np.testing.assert_allclose(found, unit(network(as_input(pixels, 0.5, 0.5))), atol=1e-5)

    def gelu():
        return torch.nn.GELU("tanh")

    kind = {"no_causal_mask": True, "proj_bias": True, "pool_type": "last", "act_layer": gelu}
    tower = shaken(
        TextTransformer(64, width=128, heads=2, layers=2, **kind, norm_layer=lambda n: torch.nn.LayerNorm(n, 1e-6))
    )
    ours = Text(SiglipText(tower.state_dict()), Tokeniser(vocabularies.clip(64), SIGLIP2)).embed(SENTENCES)
    tokens = open_clip.SimpleTokenizer(context_length=64, clean="canonicalize")(SENTENCES)
    np.testing.assert_allclose(ours, unit(tower(tokens)), atol=2e-4)


@pytest.fixture(scope="module")
def tokenisers():
    """A small vocabulary of SigLIP 2's kind, whole and without what cannot occur."""
    whole = Tokenizer(models.BPE(unk_token="<unk>"))
    whole.normalizer = normalizers.Replace(" ", "▁")
    lines = ["A cab, a Cab; a bad CAB. ab_ba é É abba a b c"] * 3
    whole.train_from_iterator(
        lines, trainers.BpeTrainer(special_tokens=["<pad>", "<eos>", "<unk>"], show_progress=False)
    )
    whole.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    whole.enable_padding(length=64)
    description, ids = vocabularies.without_unreachable(whole.to_str())
    assert len(ids) < 0.7 * whole.get_vocab_size()
    return whole, Tokeniser(description, SIGLIP2), ids


@given(st.text("abcABCéÉ _,;.z", max_size=30))
def test_leaving_out_unreachable_tokens_changes_no_sentence(tokenisers, text):
    whole, ours, ids = tokenisers
    assert [ids[token] for token in ours(f"a{text}")] == whole.encode(canonicalize_text(f"a{text}")).ids


@pytest.mark.parametrize("backbone", BUILT_IN)
def test_rows_are_the_towers_own_on_the_whole_frame(backbone, backend, zero_shot, zero_shot_clip, tmp_path):
    video, network = write_scenes(tmp_path / "a.mp4"), towers.random_image_network(BUILT_IN[backbone])
    pixels = np.stack([Frames(video).at(second).resize((224, 224)) for second in range(12)])
    scale = (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD) if backbone == "clip" else (0.5, 0.5)
    expected = unit(network(as_input(pixels, *scale)))
    with Retriever(f"zero-shot:{backbone}", backend) as retriever:
        found = retriever.read(video)
    assert found.encoder == BUILT_IN[backbone] and (found.rows * expected).sum(axis=1).min() > 0.999
    assert expected[0] @ expected[2] < 0.99


def test_a_search_does_not_load_the_image_encoder(zero_shot, tmp_path):
    copy = shutil.copytree(zero_shot, tmp_path / "bundle")
    (copy / "onnx/image.fp32.onnx").write_bytes(b"damaged")
    with Retriever(copy) as retriever:
        assert retriever.find(retriever.encode(np.random.default_rng(0).standard_normal((9, 768))), "a door")


def test_an_image_encoder_that_is_wrong_does_not_serve(zero_shot, tmp_path, monkeypatch):
    monkeypatch.setenv("TBSG_CACHE", str(tmp_path))
    with Retriever(zero_shot, "cpu") as retriever:
        run = retriever.engine.run
        monkeypatch.setattr(
            retriever.engine, "run", lambda name, x: run(name, {"pixels": x["pixels"][..., ::-1].copy()})
        )
        with pytest.raises(TbsgError, match="does not reproduce"):
            retriever.encode(write_scenes(tmp_path / "a.mp4", 2))


@pytest.fixture
def other_model(monkeypatch):
    """A small random open_clip model, made in place of the one that would be downloaded."""

    def install(**text):
        vision = {"image_size": 64, "layers": 2, "width": 64, "patch_size": 16}
        config = {"embed_dim": 96, "vision_cfg": vision, "text_cfg": {"width": 64, "heads": 2, "layers": 2, **text}}

        def create(*_, **__):
            torch.manual_seed(0)
            model = open_clip.CLIP(**config)
            model.visual.preprocess_cfg = {"mean": (0.3, 0.4, 0.5), "std": (0.2, 0.3, 0.4)}
            return model.eval()

        monkeypatch.setattr(open_clip, "create_model", create)
        monkeypatch.setattr(open_clip, "get_model_config", lambda _: config)
        return create()

    yield install
    names.published.cache_clear()
    _load_text.cache_clear()


@pytest.mark.parametrize("text", [{}, {"no_causal_mask": True, "context_length": 70}], ids=["causal", "padded"])
def test_any_open_clip_model_is_served_in_every_precision(other_model, text, tmp_path, monkeypatch):
    monkeypatch.setenv("TBSG_CACHE", str(tmp_path / "cache"))
    model, pixels = other_model(**text), generated.pictures(64, 3, 5)
    encoder = names.encoder_named(LAION)
    assert (encoder.name, encoder.width, encoder.causal) == (LAION, 96, not text)
    export(Source.zero_shot(encoder=encoder), tmp_path / "bundle", ["fp16", "int8"], tensorrt=False)
    rows = unit(model.encode_image(as_input(pixels, (0.3, 0.4, 0.5), (0.2, 0.3, 0.4))))
    sentences = unit(model.encode_text(open_clip.SimpleTokenizer(context_length=encoder.context)(SENTENCES)))
    for precision, least in {"fp32": 0.99999, "fp16": 0.9999, "int8": 0.995}.items():
        with Retriever(tmp_path / "bundle", "cpu", precision) as retriever:
            together = retriever.image_encoder(pixels), retriever.embed(SENTENCES)
            alone = retriever.image_encoder(pixels[1:2]), retriever.embed(SENTENCES[1:2])
        for found, single, expected in zip(together, alone, (rows, sentences), strict=True):
            assert (found * expected).sum(1).min() > least
            np.testing.assert_allclose(single[0], found[1], atol=2e-3)
    files = Bundle(tmp_path / "bundle").manifest.files
    sizes = [(tmp_path / f"bundle/onnx/text.{form}.onnx.data").stat().st_size for form in ("int8-cpu", "fp32")]
    assert "onnx/image.int8.onnx" in files and sizes[0] < 0.3 * sizes[1]


def test_towers_are_built_once_and_again_if_the_cache_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TBSG_CACHE", str(tmp_path / "cache"))
    tower, built = encoders.text_tower(load_text(TextConfig(encoder="random", random_layers=1, random_width=64))), []
    build = tower._build
    monkeypatch.setattr(tower, "_build", lambda *arguments: built.append(1) or build(*arguments))

    def write(name):
        (tmp_path / name).mkdir()
        tower.write("int8-cpu", tmp_path / name)
        return (tmp_path / name / "onnx/text.int8-cpu.onnx.data").read_bytes()

    assert write("first") == write("second") and len(built) == 1
    next(tmp_path.glob("cache/encoders/*/onnx/*.data")).write_bytes(b"damaged")
    assert write("third") == write("fourth") != b"damaged" and len(built) == 2


@pytest.mark.parametrize("name", ["manifest.json", "tokenizer.json", "onnx/image.fp32.onnx.data"])
def test_a_damaged_built_in_bundle_is_made_again(zero_shot, name, tmp_path, monkeypatch):
    monkeypatch.setenv("TBSG_CACHE", str(tmp_path / "cache"))
    folder, commands = built_in.cached_folder("siglip2", "fp32"), []

    def child(command, **_):
        commands.append(command)
        shutil.copytree(zero_shot, folder)
        return built_in.subprocess.CompletedProcess(command, 0)

    shutil.copytree(zero_shot, folder)
    (folder / name).write_bytes(b"damaged")
    monkeypatch.setattr(built_in.subprocess, "run", child)
    with Retriever("zero-shot", "cpu", "fp32") as retriever:
        assert retriever.image_encoder(generated.pictures(224, 1, 0)).shape == (1, 768)
    assert len(commands) == 1 and "--only=fp32" in commands[0]


def test_one_form_is_exported_alone(tmp_path):
    export(Source.zero_shot(TRAINING_FREE.with_settings(TEXT)), tmp_path / "bundle", only="int8-cpu")
    assert {path.name.split(".")[1] for path in tmp_path.glob("bundle/onnx/*")} == {"int8", "int8-cpu"}
    with Retriever(tmp_path / "bundle") as retriever:
        assert retriever.precision == "int8" and retriever.encode(write_scenes(tmp_path / "a.mp4", 2))
    for options, message in (
        ({"backend": "cuda"}, "no form that cuda uses"),
        ({"precision": "fp32"}, "without --only"),
    ):
        with pytest.raises(TbsgError, match=message):
            Retriever(tmp_path / "bundle", **options)


def foreign(path, width, rows=12, **about):
    np.savez(path, x=np.random.default_rng(0).standard_normal((rows, width)), metadata_json=json.dumps(about))
    return Path(path)


@pytest.mark.parametrize(
    ("width", "about", "backbone"),
    [
        (512, {}, "clip"),
        (512, {"model_name": "ViT-B/32"}, "clip"),
        (512, {"model_name": "ViT-B/16"}, "ViT-B-16-quickgelu/openai"),
        (512, {"model_name": "ViT-B-32", "pretrained": "laion2b_s34b_b79k"}, LAION),
        (768, {"model_name": "google/siglip2-base-patch16-224"}, "siglip2"),
        (768, {}, "siglip2"),
    ],
)
def test_zero_shot_takes_the_encoder_that_the_features_name(width, about, backbone, tmp_path):
    files = [tmp_path / "a.mp4", foreign(tmp_path / "a.npz", width, **about)]
    assert built_in.resolve("zero-shot", features=files) == f"zero-shot:{backbone}"
    assert built_in.resolve("zero-shot", "clip", features=files) == "zero-shot:clip"
    assert built_in.resolve(tmp_path, features=files) == tmp_path


def test_clip_features_are_answered_by_clip_and_no_others_are(tbsg, zero_shot, zero_shot_clip):
    assert "on clip" in tbsg("find", "zero-shot", foreign("a.npz", 512), "a door")[2]
    assert "zero-shot:clip takes them" in tbsg("find", "zero-shot:siglip2", "a.npz", "a door")[2]
    assert "different encoders" in tbsg("find", "zero-shot:siglip2", "a.npz", "a door", "--backbone=clip")[2]
    assert "takes siglip2 features, not clip" in tbsg("find", zero_shot, "a.npz", "a door", "--backbone=clip")[2]
    for model in (LAION, "laion/CLIP-ViT-B-32-laion2B-s34B-b79K", "ViT-B-32-quickgelu/laion400m_e32", "ViT-B/16"):
        status, _, err = tbsg("find", "zero-shot:clip", foreign("b.npz", 512, model_name=model), "a door")
        assert status == 1 and f"made by {model}" in err


def test_stored_rows_fit_by_encoder_step_and_offset():
    wanted = RowSpec.of(CLIP, SECOND)
    check_rows(RowSpec(backbone="clip", widths=(512,), time=TimeBase(step_s=1, offset_s=0.03)), wanted, "it")
    for stored, message in {
        RowSpec.of(CLIP.model_copy(update={"name": LAION}), SECOND): f"made by {LAION}",
        RowSpec.of(CLIP, TimeBase(step_s=2)): "a row every 2 s",
        RowSpec.of(CLIP, TimeBase(step_s=1, offset_s=0.5)): "first row at 0.5 s",
        RowSpec(backbone="other", widths=(512,), time=SECOND): "has other rows",
    }.items():
        with pytest.raises(TbsgError, match=message):
            check_rows(stored, wanted, "it")


def test_a_file_with_another_offset_is_refused(bundle, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((9, 64)), timestamps=np.arange(9) + 2.5)
    with Retriever(bundle) as retriever, pytest.raises(TbsgError, match=r"first row at 2\.5 s"):
        retriever.encode(tmp_path / "a.npz")


def test_rows_of_any_width_train_with_no_backbone_and_no_graph(tbsg, tmp_path):
    data = [*write_data(tmp_path / "data", 4, width=192, graphs=False), "--annotations=data/all.txt"]
    status, _, err = tbsg("train", *data, *as_options("fast", "train.epochs=1"), "--out=run")
    spec = json.loads(Path("run/run.json").read_text())["spec"]
    assert status == 0 and "graph stream is off" in err
    assert (spec["graph"], spec["rows"]["backbone"], spec["rows"]["widths"]) == (None, "other", [192])
    assert tbsg("train", "--resume", "--out=run")[0] == tbsg("eval", "run", *data)[0] == 0


def test_a_folder_of_released_features_keeps_its_encoder_and_its_view(tbsg, zero_shot, zero_shot_clip):
    from tbsg_runtime.io.storage import checksum

    old, new = (write_scenes(Path(f"{name}.mp4"), seed=seed) for seed, name in enumerate(("old", "new")))
    Path("out").mkdir()
    settings = {"backbone": "clip", "step_s": 1.0, "graph": "none", "detector": {}}
    released = FeatureFile(old, np.ones((12, 512)), SECOND, 12.0, CLIP.name)
    write_features(Path("out/old.npz"), released, {"sha256": checksum(old), "settings": settings})
    assert tbsg("extract", old, new, "--out=out", "--graph=none")[1] == "1 extracted, 1 skipped, 0 failed\n"

    preprocess = open_clip.image_transform(224, is_train=False)
    expected = unit(towers.random_image_network(CLIP)(torch.stack([preprocess(Frames(new).at(t)) for t in range(12)])))
    found = read_features(Path("out/new.npz"))
    assert found.encoder == CLIP.seeing("centre") and (found.rows * expected).sum(1).min() > 0.9995
    Path("a.txt").write_text("old 1 5##one\nnew 2 6##two\n")
    options = as_options("fast", *WIDE_TEXT, "train.epochs=1")
    assert tbsg("train", "--annotations=a.txt", "--features=out", *options, "--out=run")[0] == 0
    assert json.loads(Path("run/run.json").read_text())["spec"]["rows"]["encoder"]["view"] == "centre"


@pytest.mark.skipif(not os.environ.get("TBSG_REAL_ENCODERS"), reason="needs TBSG_REAL_ENCODERS=1, and downloads 2 GB")
@pytest.mark.parametrize("backbone", BUILT_IN)
@torch.no_grad()
def test_the_real_encoders_equal_open_clips(backbone, tmp_path, monkeypatch):
    from matplotlib.cbook import get_sample_data

    monkeypatch.setenv("TBSG_CACHE", str(tmp_path))  # The shared one holds random towers.
    limit_wait()
    name, tag = BUILT_IN[backbone].name.split("/")
    model, photo = open_clip.create_model(name, pretrained=tag).eval(), Image.open(get_sample_data("grace_hopper.jpg"))
    pixels = np.stack([photo.resize((224, 224)), *generated.pictures(224, 2, 9)])
    if backbone == "clip":
        tokens = open_clip.get_tokenizer(name)(SENTENCES)
    else:  # open_clip reads this same file through transformers, which need not be installed.
        whole = Tokenizer.from_file(towers.download(towers.REPOSITORIES[SIGLIP2.name], "tokenizer.json"))
        whole.enable_padding(length=64)
        tokens = torch.tensor([whole.encode(canonicalize_text(basic_clean(each))).ids for each in SENTENCES])
    scale = model.visual.preprocess_cfg["mean"], model.visual.preprocess_cfg["std"]
    rows, sentences = unit(model.encode_image(as_input(pixels, *scale))), unit(model.encode_text(tokens))
    for precision, least in {"fp32": 0.99999, "fp16": 0.9995, "int8": 0.99}.items():
        with Retriever(f"zero-shot:{backbone}", "cpu", precision) as retriever:
            assert (retriever.image_encoder(pixels) * rows).sum(1).min() > least
            assert (retriever.embed(SENTENCES) * sentences).sum(1).min() > least
