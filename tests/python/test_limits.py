"""Input beyond a limit of `docs/limits.md` is refused with that limit."""

import functools
import json
import struct

import numpy as np
import pytest
import rillet
from support import CHECKPOINTS, GOLDEN

pytestmark = pytest.mark.usefixtures("built_library")


@pytest.fixture(scope="module")
def wan(built_library):
    return rillet.load(CHECKPOINTS / "longlive2-tiny", device="cpu", parts=[])


def safetensors_of(names, shape=(0,)):
    header = json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]} for name in names}).encode()
    return struct.pack("<Q", len(header)) + header


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        (lambda: struct.pack("<Q", 100_000_001) + b"{}", "100000000"),
        (lambda: safetensors_of(map(str, range(500_001))), "500000"),
        (lambda: safetensors_of(["a"], [0] * 9), "8"),
        (lambda: b"GGUF" + struct.pack("<IQQ", 3, 500_001, 0), "500000"),
    ],
)
def test_weight_files(wan, tmp_path, content, limit):
    (tmp_path / "a.safetensors").write_bytes(content())
    with pytest.raises((rillet.BadFileError, rillet.UnsupportedError), match=rf"a\.safetensors.*\b{limit}\b"):
        wan.derive(lora=[{"file": tmp_path / "a.safetensors"}])


def test_nesting(wan):
    with pytest.raises(rillet.InvalidArgumentError, match="24 deep"):
        wan.sampler(prompt=functools.reduce(lambda inner, _: {"a": inner}, range(25), 1))


def test_texts_and_pictures(wan):
    bagel = rillet.load(GOLDEN / "bagel/checkpoints/tiny", device="cpu", parts=[])
    for model, limit, cause in (wan, 1 << 20, "the most is 1048576"), (bagel, 4 << 20, "the limit is 32768"):
        with pytest.raises(rillet.InvalidArgumentError, match=cause):
            model.sampler(prompt="a" * (limit + 1))
        for sides in (1, 65536), (16385, 16384):
            with pytest.raises(rillet.InvalidArgumentError, match=r"65535.*2\^28"):
                model.sampler(prompt="a", image=np.zeros((*sides, 1), np.uint8))


def test_prompts_beyond_the_video_get_a_warning(wan, caplog):
    for prompts, warnings in ("ab", 0), ("abc", 1):
        wan.sampler(prompts=list(prompts), width=32, height=32, pixel_frames=61)
        assert sum("the last are not used" in record.message for record in caplog.records) == warnings


def test_paths_and_names(wan):
    for call in rillet.load, wan.sampler, wan.run, wan.load_sampler:
        with pytest.raises(rillet.InvalidArgumentError, match="has 4097 bytes; the most is 4096"):
            call("a" * 4097)
