import struct
import zlib

import numpy as np
import pytest
import torch
from domain_models import save_timm, timm_model
from torch import nn

import fastrob as fr
from fastrob.domains.fidelity import check_fidelity
from fastrob.domains.image.folders import pictures_below

Image = pytest.importorskip("PIL.Image")
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)
PHOTO = Image.fromarray(PIXELS)


def small(**options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return fr.image_classifier(network, **{"mean": (0.5,) * 3, "std": (0.25,) * 3} | options)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_timm_folders_give_timms_own_answer(architecture, tmp_path):
    model, data = timm_model(architecture), pytest.importorskip("timm.data")
    classifier = fr.image_classifier(save_timm(model, tmp_path), device="cpu", safetensors_only=True)
    expected = model(data.create_transform(**data.resolve_model_data_config(model))(PHOTO)[None])
    torch.testing.assert_close(classifier.model(classifier.encode(PHOTO).x), expected, atol=1e-4, rtol=1e-4)
    assert classifier.class_names[1].startswith("goldfish")


@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_transformers_folders_give_their_processors_own_answer(family, tmp_path):
    hf = pytest.importorskip("transformers")
    if family == "vit":
        config = hf.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32)
        processor = hf.ViTImageProcessor(size={"height": 32, "width": 32})
    else:
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
        processor = hf.ConvNextImageProcessor(size={"shortest_edge": 32}, image_mean=[0.2, 0.4, 0.6])
    config.id2label = {0: "cat", 1: "dog"}
    model = hf.AutoModelForImageClassification.from_config(config).eval()
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    classifier = fr.image_classifier(tmp_path, device="cpu")
    batch = classifier.encode([PHOTO], segments=[np.tile(np.arange(60) // 30 * 700, (40, 1))])
    expected = model(**processor(PHOTO, return_tensors="pt")).logits
    torch.testing.assert_close(classifier.model(batch.x).logits, expected, atol=1e-4, rtol=1e-4)
    assert classifier.class_names == ["cat", "dog"] and batch.groups.unique().tolist() == [0, 700]


def test_every_kind_of_file_comes_out_as_a_viewer_shows_it(tmp_path):
    grey, exif = PIXELS[..., :1], Image.Exif()
    exif[0x0112] = 6
    palette, alpha = PHOTO.quantize(16), np.where(grey > 128, 255, 0).astype(np.uint8)
    files = {
        "grey.png": (Image.fromarray(grey[..., 0]), {}, grey),
        "deep.png": (Image.fromarray(grey[..., 0].astype(np.uint16) * 257), {}, grey),
        "palette.png": (palette, {}, np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]),
        "clear.png": (Image.fromarray(np.dstack([PIXELS, alpha])), {}, np.where(alpha, PIXELS, 255)),
        "inks.tif": (PHOTO.convert("CMYK"), {}, PIXELS),
        "turned.png": (Image.fromarray(np.rot90(PIXELS)), {"exif": exif}, PIXELS),
    }
    for name, (image, options, expected) in files.items():
        image.save(tmp_path / name, **options)
        with Image.open(tmp_path / name) as opened:
            for x in small().encode([tmp_path / name, opened]).x:
                assert np.allclose(255 * x.permute(1, 2, 0).numpy(), expected, atol=0.01), name


def test_resize_and_crop_match_torchvision():
    transforms = pytest.importorskip("torchvision.transforms")
    expected = transforms.ToTensor()(transforms.CenterCrop(24)(transforms.Resize(29)(PHOTO)))
    assert torch.equal(small(resize=29, crop=24).encode(PHOTO).x[0], expected)


def test_epsilon_is_in_pixel_units(device):
    classifier = fr.image_classifier(lambda x: x.sum((1, 2, 3)), mean=0.5, std=0.2, threshold=0)
    found = fr.robustness(classifier, torch.full((1, 1, 4, 4), 0.6, device=device))
    assert float(found.epsilon) == pytest.approx(0.1 * 4, rel=1e-3)


def test_features_are_pixels_patches_or_segments():
    halves = np.tile(np.arange(60) // 30, (40, 1))
    for options, shape in [
        ({}, (40, 60)),
        ({"patch": 16}, (3, 4)),
        ({"segments": halves}, (2,)),
        ({"segments": lambda image: (image[..., 0] * 2.9).astype(int)}, (3,)),
    ]:
        assert fr.explain(small(**options), [PHOTO, PHOTO], "grad").scores.shape == (2, *shape)
    groups = small(resize=20, crop=20).encode([PHOTO, PHOTO], segments=[halves, 1 - halves]).groups
    assert groups[:, 0, 0].tolist() == [[0] * 10 + [1] * 10, [1] * 10 + [0] * 10]


def test_bad_images_are_named(tmp_path):
    (tmp_path / "notes.png").write_text("not a picture")
    for inputs, message in [
        ([PHOTO, tmp_path / "notes.png"], "input 1 .* cannot be read"),
        ([PHOTO, PHOTO.resize((8, 8))], "resize and crop"),
        (torch.rand(1, 8, 8, 3), "channels first"),
        (Image.new("1", (13_000, 13_000)), "limit"),
        (Image.new("L", (1, 1000)), "times the other"),
        (Image.new("F", (8, 8)), "32-bit"),
    ]:
        with pytest.raises(ValueError, match=message):
            small().encode(inputs)
    with pytest.raises(ValueError, match="mean and std"):
        small(mean=None, std=None)


class Echo(nn.Module):
    """Returns what it is given, so that the least change in the preprocessing shows."""

    def forward(self, pixel_values):
        return pixel_values.flatten(1)


def processors():
    """By name, each processor and how its owner would call it."""
    hf, vision = pytest.importorskip("transformers"), pytest.importorskip("torchvision")
    old, new = vision.transforms, pytest.importorskip("torchvision.transforms.v2")
    cubic, size = old.InterpolationMode.BICUBIC, {"size": {"height": 32, "width": 32}}
    transforms = {
        "preset": vision.models.EfficientNet_B0_Weights.DEFAULT.transforms(crop_size=24, resize_size=30),
        "compose": old.Compose([old.Resize(30, cubic), old.ToTensor(), old.Normalize(0.4, 0.2)]),
        "overshoot": new.Compose([new.ToImage(), new.ToDtype(torch.float32, True), new.Resize(70, cubic)]),
        "to grey": old.Compose([old.Grayscale(), old.ToTensor()]),
        "caffe": lambda image: torch.tensor(np.array(image)).permute(2, 0, 1).flip(0) - 120.0,
        "inverted": lambda image: 1 - old.ToTensor()(image),
    }
    others = {
        "offset": hf.EfficientNetImageProcessor(rescale_offset=True, rescale_factor=1 / 127.5, **size),
        "unscaled": hf.ViTImageProcessor(do_rescale=False, **size),
        "bgr": hf.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=24),
    }
    return {name: (one, one) for name, one in transforms.items()} | {
        name: (one, lambda image, one=one: one(image, return_tensors="pt").pixel_values[0])
        for name, one in others.items()
    }


def test_the_model_gets_what_its_own_processor_gives():
    for name, (processor, own) in processors().items():
        classifier = fr.image_classifier(Echo(), processor=processor)
        x, expected = classifier.encode(PHOTO).x, own(PHOTO).flatten()
        assert (classifier.model(x)[0] - expected).abs().max() < 1e-5 * expected.abs().max(), name
        assert name == "overshoot" or (x.min() >= 0 and 0.6 < x.max() <= 1), name
        assert fr.explain(classifier, [PHOTO], "grad").scores.shape[1:] == x.shape[2:]
        if len(x[0]) == 3:
            red = classifier.encode(Image.new("RGB", (40, 40), "red")).x[0, :, 9, 9]
            assert red.tolist() == pytest.approx([1, 0, 0], abs=1e-5), name


def test_segments_follow_a_processor_or_are_refused():
    known, halves = processors(), np.tile(np.arange(60) // 30 * 2, (40, 1))
    for name in ("preset", "compose", "bgr"):
        classifier = fr.image_classifier(Echo(), processor=known[name][0])
        line = classifier.encode([PHOTO], segments=[halves]).groups[0, 0, 5]
        assert line.unique().tolist() == [0, 2] and abs(float(line.float().mean()) - 1) < 0.1
    opaque = fr.image_classifier(Echo(), processor=known["compose"][0].__call__)
    with pytest.raises(ValueError, match=r"input 0 .* would blend"):
        opaque.encode([PHOTO], segments=[halves])


def test_processors_that_fix_no_function_of_the_pixels_are_refused():
    transforms = pytest.importorskip("torchvision.transforms")
    plain = transforms.ToTensor()
    for processor, words in [
        (transforms.Compose([transforms.RandomCrop(16), plain]), "is random"),
        (lambda image: plain(image) - plain(image).mean(), "its own statistics"),
        (transforms.Resize(16), "must return a tensor"),
        (np.array, "channels, height, width"),
        ("imagenet", "processor must be"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            fr.image_classifier(Echo(), processor=processor)


def test_models_of_one_channel_get_grey_pictures(device):
    timm, transforms = pytest.importorskip("timm"), pytest.importorskip("torchvision.transforms")
    model = timm.create_model("test_resnet", in_chans=1, num_classes=2).eval().to(device)
    config = timm.data.resolve_model_data_config(model) | {"mean": (0.4,), "std": (0.2,)}
    for options, own in [
        ({"mean": 0.4, "std": 0.2}, timm.data.create_transform(**config)),
        ({"processor": transforms.ToTensor()}, transforms.ToTensor()),
    ]:
        classifier = fr.image_classifier(model, **options)
        found = classifier.model(classifier.encode(PHOTO).x.to(device))
        torch.testing.assert_close(found, model(own(PHOTO.convert("L"))[None].to(device)))
    with pytest.raises(ValueError, match="in_chans=1"):
        fr.image_classifier(model)


def test_a_model_in_half_precision_is_normalised_in_full():
    network, (processor, _) = (
        nn.Sequential(nn.Conv2d(3, 2, 30), nn.Flatten()).bfloat16(),
        processors()["compose"],
    )
    classifier = fr.image_classifier(network, processor=processor)
    assert classifier.model(classifier.encode(PHOTO).x).equal(network(processor(PHOTO)[None].bfloat16()))
    assert fr.robustness(classifier, [PHOTO]).solved.all()


def test_a_wrapper_that_changes_the_function_is_refused():
    classifier, x = small(), torch.rand(2, 3, 8, 8)
    check_fidelity(classifier, fr.Batch(x), lambda: classifier.network((x - 0.5) / 0.25).numpy(), "")
    with pytest.raises(ValueError, match=r"not give its own outputs.*Mend it"):
        check_fidelity(classifier, fr.Batch(x), lambda: classifier.network((x - 0.4) / 0.25), "Mend it")


def save_deep_png(path, levels):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, bands = levels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in levels))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", lines) + chunk(b"IEND", b"")
    )
    return path


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_twelve_bits_keep_every_level(bands, tmp_path):
    colours = 1 if bands < 3 else 3
    levels = np.full((64, 64, bands), 65535)
    levels[..., :colours] = np.random.default_rng(0).permutation(64 * 64 * colours).reshape(64, 64, -1) % 4096
    path, wanted = save_deep_png(tmp_path / "scan.png", levels), levels[..., :colours]
    for white in (65535, 4095):
        x = small(white=white).encode(path).x[0].permute(1, 2, 0).numpy()
        assert np.abs(x * white - wanted).max() < 0.01
    with pytest.raises(ValueError, match="above white=1023"):
        small(white=1023).encode(path)


def test_sixteen_bit_tiffs_are_upright_and_positive(tmp_path):
    levels = np.arange(40 * 60, dtype=np.uint16).reshape(40, 60)
    for tags, expected in [({274: 6}, np.rot90(levels, -1)), ({262: 0}, 65535 - levels)]:
        Image.fromarray(levels).save(tmp_path / "scan.tif", tiffinfo=tags)
        assert np.abs(65535 * small().encode(tmp_path / "scan.tif").x[0, 0].numpy() - expected).max() < 0.01


def test_twelve_bits_survive_every_resize(tmp_path):
    path, known = save_deep_png(tmp_path / "scan.png", np.arange(4096).reshape(64, 64, 1)), processors()
    made = [
        fr.image_classifier(Echo(), processor=known[name][0])
        for name in ("preset", "compose", "offset", "bgr")
    ]
    for classifier in (*made, small(resize=30), fr.image_classifier(timm_model())):
        x = classifier.encode(path).x
        assert len((x * 65535).round().unique()) > 500 and float(x.mean()) == pytest.approx(1 / 32, rel=0.03)
    with pytest.raises(ValueError, match="16 bits, which the processor cannot keep"):
        fr.image_classifier(Echo(), processor=known["inverted"][0]).encode(path)


def test_pictures_in_a_folder_are_known_by_name_or_content(tmp_path):
    formats = {
        "a.jpg": "JPEG",
        "b.jpe": "JPEG",
        "c.jp2": "JPEG2000",
        "d.tga": "TGA",
        "e": "PNG",
        "f.dat": "BMP",
    }
    for name, kind in (formats | {"g.nef": "TIFF", "h.pdf": "PDF", ".hidden.png": "PNG"}).items():
        PHOTO.save(tmp_path / name, kind)
    for name in ("labels.csv", "README", "torn.png"):
        (tmp_path / name).write_text("a,b\n1,2\n")
    pictures, others = pictures_below(tmp_path)
    assert [one.name for one in pictures] == [*formats, "torn.png"]
    assert [one.name for one in others] == ["README", "g.nef", "h.pdf", "labels.csv"]
    assert small().encode(pictures[:-1]).x.shape == (6, 3, 40, 60)
