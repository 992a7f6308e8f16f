"""A umT5 tokenizer of over 1 MiB, which is built in the background while the weights are read."""

import json
from pathlib import Path
from typing import Any

import pytest
import rillet
from support import write_checkpoint
from tokenizers import Tokenizer

pytestmark = pytest.mark.usefixtures("built_library")

TOKENIZER = "google/umt5-xxl/tokenizer.json"
PROMPT = "a red fox runs through fresh snow"


def write_large_model(folder: Path, **model_fields: Any) -> Path:
    """The added pieces match no prompt here, so the small encoder knows every id."""
    path = write_checkpoint("longlive2-tiny-4heads", folder) / TOKENIZER
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"] += [[f"#unused{index}", -20.0] for index in range(60_000)]
    tokenizer["model"] |= model_fields
    path.write_text(json.dumps(tokenizer))
    assert path.stat().st_size > 1 << 20
    return folder


def test_it_gives_the_ids_of_the_tokenizers_package(tmp_path: Path) -> None:
    folder = write_large_model(tmp_path)
    expected = Tokenizer.from_file(str(folder / TOKENIZER)).encode(PROMPT, add_special_tokens=False).ids
    model = rillet.load(folder, device="cpu")
    assert model.run("encode_text", prompt=PROMPT)["ids"].tolist() == [*expected, 1]


def test_a_broken_one_is_named_by_every_use(tmp_path: Path) -> None:
    model = rillet.load(write_large_model(tmp_path, unk_id=10**6), device="cpu")
    for _ in range(2):
        with pytest.raises(rillet.BadFileError, match=r"tokenizer\.json.*not a tokenizer"):
            model.run("encode_text", prompt=PROMPT)
