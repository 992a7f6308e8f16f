"""Names on the hub, against a server that stands for it, and once against the real one."""

import json
import os
import threading

import huggingface_hub
import pytest
from hub_server import PULL_REQUEST_COMMIT, Hub
from PIL import Image
from support import BUILD, CHECKPOINTS, GOLDEN, run

VIDEO = ["-p", "A fox.", "--device=cpu", "--size=32x32", "--frames=5", "-o", "-"]
NETWORK = "model_bf16.pt"
QUICK = {"HF_HUB_ETAG_TIMEOUT": "1", "HF_HUB_DOWNLOAD_TIMEOUT": "1"}


def video(model="some/model", *flags):
    return ["video", "-m", model, *VIDEO, "--steps=1", *flags]


def starts(hub, name):
    """The byte from which each download of a file began."""
    return [start for file, start, _ in hub.sent if file == name]


def weights_sent(hub):
    return {file for file in hub.files_sent() if not file.endswith((".json", ".txt", ".yaml"))}


def split_release(hub, checkpoint, base, release, network):
    """Publishes a network apart from Wan's other files, and gives the folder that has them all."""
    folder = hub.publish(base, checkpoint)
    files = hub.repositories[base]
    hub.repositories[release] = {new: files.pop(old) for old, new in network.items()}
    files["diffusion_pytorch_model.safetensors"] = b"?"
    return folder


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
    hub.output("pack", "some/model", "--device=cpu", "-o", "packed")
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


@pytest.mark.parametrize(
    ("checkpoint", "base", "release", "network"),
    [
        ("longlive2-tiny", "Wan2.2-TI2V-5B", "LongLive-2.0-5B", {NETWORK: NETWORK}),
        (
            "longlive1-tiny",
            "Wan2.1-T2V-1.3B",
            "LongLive-1.3B",
            {name: f"models/{name}" for name in ("longlive_base.pt", "lora.pt")},
        ),
    ],
)
def test_a_known_release_needs_only_its_name(hub, checkpoint, base, release, network):
    release = f"Efficient-Large-Model/{release}"
    folder = split_release(hub, checkpoint, f"Wan-AI/{base}", release, network)
    hub.repositories[release] |= {"checkpoints/self_forcing_dmd.pt": b"?", "checkpoints/ode_init.pt": b"?"}
    expected = run(BUILD / "rillet", *video(folder))
    encoder = next(folder.rglob("models_t5*"))
    assert hub.output(*video(release, f"--set=text_encoder_file={encoder}")) == expected
    assert weights_sent(hub) == {*network.values(), f"{base[:6]}_VAE.pth"}
    assert hub.output(*video(release)) == hub.output(*video(release), HF_HUB_OFFLINE="1") == expected
    assert weights_sent(hub) == {*network.values(), f"{base[:6]}_VAE.pth", encoder.name}


def test_a_release_s_own_checkpoint_runs_and_its_others_stay(hub):
    release, flags = "caiyiyi1998/FloodDiffusion2", ["-p", "a person walks", "--frames=3", "--device=cpu", "-o"]
    hub.output("motion", "-m", hub.publish(release, GOLDEN / "flood/checkpoints/flood-tiny"), *flags, "expected.npy")
    hub.move_text_encoder(release, "Wan-AI/Wan2.1-T2V-1.3B")
    hub.repositories[release]["checkpoints/other/model.ckpt"] = b"?"
    hub.output("motion", "-m", release, *flags, "found.npy")
    assert (hub.folder / "found.npy").read_bytes() == (hub.folder / "expected.npy").read_bytes()
    assert "checkpoints/other/model.ckpt" not in hub.files_sent()


@pytest.mark.parametrize(
    ("name", "files", "release"),
    [
        ("tencentarc/rollingforcing", {"diffusion_pytorch_model.safetensors": b"?"}, "Rolling Forcing"),
        ("some/copy", {"krea-realtime-video-14b.safetensors": b"?"}, "Krea"),
    ],
)
def test_a_release_that_cannot_run_is_refused_before_any_weights_come(hub, name, files, release):
    hub.repositories["wan/base"] = {"models_t5_umt5-xxl-enc-bf16.pth": b"?", "Wan2.1_VAE.pth": b"?"}
    hub.repositories[name] = files | hub.repositories["wan/base"]
    for command in video(name), video("wan/base", f"--weights=hf://{name}"), ["info", name]:
        message = hub.refusal(*command)
        assert release in message and "does not run" in message
    assert not weights_sent(hub)


@pytest.mark.parametrize("name", ["wan22-t2v-a14b-tiny", "wan22-i2v-a14b-tiny-diffusers", "wan21-i2v-tiny"])
def test_a_second_expert_and_clip_are_fetched_too(hub, name):
    hub.publish("some/model", GOLDEN / "wan-clips/checkpoints" / name)
    image = [f"--image={hub.folder / 'a.png'}"] * ("i2v" in name)
    Image.new("RGB", (8, 8)).save(hub.folder / "a.png")
    assert hub.output(*video("some/model", *image)).startswith(b"YUV4MPEG2")


def test_two_candidates_are_listed_and_neither_is_fetched(hub):
    hub.publish("some/model", "longlive2-tiny")
    files = hub.repositories["some/model"]
    for other in f"old/{NETWORK}", "diffusion_pytorch_model.safetensors", "self_forcing_dmd.pt", "old/Wan2.2_VAE.pth":
        hub.repositories["some/model"] = files | {other: b"?"}
        message = hub.refusal(*video())
        assert other in message and ("Wan2.2_VAE.pth, " if "VAE" in other else f"{NETWORK}, ") in message and not hub.sent
    hub.repositories["some/model"] = files | {f"old/{NETWORK}": b"?", "loras/high_noise.safetensors": b"?"}
    hub.output(*video(f"hf://some/model/{NETWORK}"))
    assert not any("/" in file for file in weights_sent(hub))


def test_info_fetches_no_weights(hub):
    release, base = "Efficient-Large-Model/LongLive-2.0-5B", "Wan-AI/Wan2.2-TI2V-5B"
    split_release(hub, "longlive2-tiny", base, release, {NETWORK: NETWORK})
    listed, text = json.loads(hub.output("info", "--json", release)), hub.output("info", release).decode()
    assert (listed["family"], listed["release"], hub.sent) == ("wan", "LongLive 2.0", [])
    assert all(words in text for words in ("LongLive 2.0", f"B  {release}/{NETWORK}", f"{base}/Wan2.2_VAE.pth", "sink_size"))
    hub.output(*video(release))
    assert {file["file"] for file in listed["files"]} == hub.files_sent()
    assert all(file["bytes"] == len(hub.repositories[file["repository"]][file["file"]]) for file in listed["files"])
    assert b"Memory in f32" in hub.output("info", "--device=cpu", release)


def test_passing_faults_are_tried_again(hub):
    expected = run(BUILD / "rillet", *video(hub.publish("some/model", "longlive2-tiny")))
    hub.faults = {"listing": [429, "drop"], f"HEAD {NETWORK}": [429, 503], NETWORK: [503, "drop", "stall", *["drop"] * 6]}
    assert hub.output(*video(), **QUICK) == expected and not any(hub.faults.values())
    assert starts(hub, NETWORK) == [0, *range(0, 9000, 1000)]


def test_a_listing_that_stalls_is_asked_for_again_or_left_for_the_cache(hub):
    hub.publish("some/model", "longlive2-tiny")
    hub.faults = {"listing": ["stall"]}
    expected = hub.output(*video(), **QUICK)
    hub.faults = {"listing": ["stall", "stall"]}
    result = hub.rillet(*video(), **QUICK)
    assert result.stdout == expected and b"using the cached" in result.stderr and hub.faults["listing"] == ["stall"]


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_download_that_stops_goes_on_at_the_next_run(hub, takes_ranges):
    expected = run(BUILD / "rillet", *video(hub.publish("some/model", "longlive2-tiny")))
    hub.faults = {NETWORK: ["drop", *[429] * 6]}
    assert "run the command again to go on" in hub.refusal(*video())
    assert "no copy" in hub.refusal(*video(), HF_HUB_OFFLINE="1")
    hub.sent, hub.takes_ranges = [], takes_ranges
    assert hub.output(*video()) == expected and starts(hub, NETWORK)[-1] == (1000 if takes_ranges else 0)


@pytest.mark.parametrize("damaged", [NETWORK, "a note #1.txt"])
def test_a_damaged_file_is_never_cached(hub, damaged):
    expected = run(BUILD / "rillet", *video(hub.publish("some/model", "longlive2-tiny")))
    hub.spoil = lambda file, content: content[:-1] + b"~" if file == damaged else content
    assert f"{damaged}: it came damaged" in hub.refusal(*video())
    cached = [path.read_bytes() for path in (hub.folder / "home").rglob("blobs/*")]
    assert all(content in hub.repositories["some/model"].values() for content in cached)
    hub.spoil = lambda file, content: content
    assert hub.output(*video()) == expected


def test_the_token_goes_to_the_hub_alone_and_names_stay_in_the_cache(hub):
    hub.publish("some/model", "longlive2-tiny")
    hub.repositories["some/model"]["../../../../../escaped.json"] = b"{}"
    hub.repositories["some/other"], hub.authorization = {"README.md": b"?"}, "Bearer secret"
    assert "set HF_TOKEN" in hub.refusal(*video()) and "set HF_TOKEN" in hub.refusal(*video(), HF_TOKEN="expired")
    hub.output(*video(), HF_TOKEN="secret")
    assert {token for file, _, token in hub.sent if file in weights_sent(hub)} == {None}
    assert not list(hub.folder.rglob("escaped.json"))
    (hub.folder / "home/token").write_text("secret\n")
    assert "no file that any family reads" in hub.refusal("info", "some/other")


def test_an_expired_token_a_home_with_a_tilde_and_a_pull_request(hub):
    expected = run(BUILD / "rillet", *video(hub.publish("some/model", "longlive2-tiny")))
    variables = {"HOME": hub.folder / "me", "HF_HOME": "~/hf", "HF_TOKEN": "expired"}
    assert hub.output(*video("some/model@refs/pr/1"), **variables) == expected
    assert hub.output(*video("hf://some/model@refs%2Fpr%2F1"), **variables, HF_HUB_OFFLINE="1") == expected
    place = {"cache_dir": hub.folder / "me/hf/hub", "local_files_only": True}
    assert PULL_REQUEST_COMMIT in huggingface_hub.hf_hub_download("some/model", NETWORK, revision="refs/pr/1", **place)
    assert "404" in hub.refusal(*video("some/model@other"))


def test_a_mirror_may_redirect_to_another_host(hub):
    expected = run(BUILD / "rillet", *video(hub.publish("some/model", "longlive2-tiny")))
    with Hub(hub.folder) as mirror:
        mirror.moved_to = hub.variables()["HF_ENDPOINT"]
        threading.Thread(target=mirror.serve_forever, args=[0.01], daemon=True).start()
        # The other host refuses any token, so this also shows that none reaches it.
        result = mirror.rillet(*video(), HF_TOKEN="of-the-mirror")
        mirror.shutdown()
    assert result.stdout == expected and b"token" not in result.stderr


def test_the_real_hub_s_client_finds_what_was_fetched(tmp_path):
    name, variables = "google/flan-t5-small", os.environ | {"HF_HUB_CACHE": str(tmp_path / "ours")}
    model = ["info", CHECKPOINTS / "longlive2-tiny", f"--set=tokenizer_file=hf://{name}/tokenizer.json"]
    run(BUILD / "rillet", *model, env=variables)
    ours = huggingface_hub.hf_hub_download(name, "tokenizer.json", cache_dir=tmp_path / "ours", local_files_only=True)
    theirs = huggingface_hub.hf_hub_download(name, "tokenizer.json", cache_dir=tmp_path / "theirs")
    assert os.readlink(ours) == os.readlink(theirs) and os.path.dirname(ours).replace("ours", "theirs") == os.path.dirname(theirs)
    with open(ours, "rb") as fetched, open(theirs, "rb") as expected:
        assert fetched.read() == expected.read()
