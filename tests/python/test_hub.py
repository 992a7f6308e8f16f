"""Names on the hub, against a server that stands for it, and once against the real one."""

import json
import os

import huggingface_hub
import pytest
from support import BUILD, CHECKPOINTS, GOLDEN, run

VIDEO = ["-p", "A fox.", "--device=cpu", "--size=32x32", "--frames=5", "-o", "-"]


@pytest.mark.parametrize("checkpoint", ["longlive2-tiny", "longlive1-tiny", "wan22-tiny-diffusers"])
def test_a_name_gives_the_folder_s_video_and_is_fetched_once(hub, checkpoint):
    flags = [*VIDEO, "--steps=2"]
    expected = run(BUILD / "rillet", "video", "-m", hub.publish("some/model", checkpoint), *flags)
    assert hub.output("video", "-m", "some/model", *flags) == expected
    assert not hub.files_sent() & {"assets/teaser.mp4", "optimizer.pt"} and len(hub.sent) == len(hub.files_sent())
    hub.sent.clear()
    assert hub.output("video", "-m", "hf://some/model@main", *flags) == expected and not hub.sent
    assert hub.output("video", "-m", "some/model", *flags, HF_HUB_OFFLINE="1") == expected
    hub.repositories.clear()
    assert b"using the cached some/model" in hub.rillet("info", "some/model").stderr


@pytest.mark.parametrize("checkpoint", ["bagel/checkpoints/tiny", "hunyuan/checkpoints/tiny", "flood/checkpoints/flood-tiny"])
def test_each_family_gets_all_its_parts(hub, checkpoint):
    def parts(model):
        return json.loads(hub.output("info", "--json", "--device=cpu", model))["parts"]

    expected = parts(hub.publish("some/model", GOLDEN / checkpoint))
    assert parts("some/model") == expected and not any("problem" in part for part in expected.values())


@pytest.mark.parametrize(("checkpoint", "network"), [("longlive2-tiny", "model_bf16.pt"), ("longlive1-tiny", "longlive_base.pt")])
def test_a_release_in_two_repositories(hub, checkpoint, network):
    expected = run(BUILD / "rillet", "video", "-m", hub.publish("wan/base", CHECKPOINTS / checkpoint), *VIDEO)
    base = hub.repositories["wan/base"]
    hub.repositories["long/live"] = {f"models/{file}": base.pop(file) for file in (network, "lora.pt") if file in base}
    base["diffusion_pytorch_model.safetensors"] = b"?"
    for weights in "hf://long/live", f"hf://long/live/models/{network}":
        assert hub.output("video", "-m", "wan/base", "--weights", weights, *VIDEO) == expected
    assert "diffusion_pytorch_model.safetensors" not in hub.files_sent()
    assert "no such file" in hub.refusal("info", "wan/base", "--weights", "hf://long/live/other.pt")


def test_a_family_takes_its_text_encoder_from_another_repository(hub):
    folder, flags = (
        hub.publish("some/motion", GOLDEN / "flood/checkpoints/flood-tiny"),
        ["-p", "a person walks", "--frames=3", "--device=cpu"],
    )
    hub.move_text_encoder("some/motion", "wan/base")
    hub.output("motion", "-m", folder, *flags, "-o", "expected.npy")
    hub.output(
        "motion",
        "-m",
        "some/motion",
        *flags,
        "-o",
        "found.npy",
        *(f"--set={part}_file=hf://wan/base" for part in ("text_encoder", "tokenizer")),
    )
    assert (hub.folder / "found.npy").read_bytes() == (hub.folder / "expected.npy").read_bytes()


def test_a_download_that_stops_goes_on_and_a_damaged_one_is_dropped(hub):
    hub.publish("some/model", "longlive2-tiny")
    hub.spoil = lambda file, content: content[:1000] if file == "model_bf16.pt" else content
    assert "run the command again to go on" in hub.refusal("info", "some/model")
    assert "no copy" in hub.refusal("info", "some/model", HF_HUB_OFFLINE="1")
    hub.spoil = lambda file, content: content[::-1] if file == "model_bf16.pt" else content
    assert "model_bf16.pt: it came damaged" in hub.refusal("info", "some/model")
    hub.spoil = lambda file, content: content
    hub.output("info", "some/model")
    assert [start for file, start, _ in hub.sent if file == "model_bf16.pt"] == [0, 1000, 0]


def test_the_token_goes_to_the_hub_alone_and_names_stay_in_the_cache(hub):
    hub.publish("some/model", "longlive2-tiny")
    hub.repositories["some/model"]["../../../../../escaped.json"] = b"{}"
    hub.repositories["some/other"], hub.authorization = {"README.md": b"?"}, "Bearer secret"
    assert "set HF_TOKEN" in hub.refusal("info", "some/model")
    hub.output("info", "some/model", HF_TOKEN="secret")
    assert {token for _, _, token in hub.sent} == {None} and not list(hub.folder.rglob("escaped.json"))
    assert "no file that any family reads" in hub.refusal("info", "some/other", HF_TOKEN="secret")


def test_the_real_hub_s_client_finds_what_was_fetched(tmp_path):
    name, variables = "google/flan-t5-small", os.environ | {"HF_HUB_CACHE": str(tmp_path / "ours")}
    model = ["info", CHECKPOINTS / "longlive2-tiny", f"--set=tokenizer_file=hf://{name}/tokenizer.json"]
    run(BUILD / "rillet", *model, env=variables)
    ours = huggingface_hub.hf_hub_download(name, "tokenizer.json", cache_dir=tmp_path / "ours", local_files_only=True)
    theirs = huggingface_hub.hf_hub_download(name, "tokenizer.json", cache_dir=tmp_path / "theirs")
    assert os.readlink(ours) == os.readlink(theirs) and os.path.dirname(ours).replace("ours", "theirs") == os.path.dirname(theirs)
    with open(ours, "rb") as fetched, open(theirs, "rb") as expected:
        assert fetched.read() == expected.read()
