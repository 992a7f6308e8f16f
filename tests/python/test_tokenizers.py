"""umT5's tokenizer as a `spiece.model`, as a tensor of ComfyUI's encoder and as GGUF metadata, against SentencePiece itself."""

import io
import random

import numpy as np
import pytest
import rillet
import sentencepiece
import torch
from safetensors.torch import save_file
from sentencepiece import SentencePieceProcessor
from support import BUILD, run, write_checkpoint, write_gguf

pytestmark = pytest.mark.usefixtures("built_library")

ENCODER = "models_t5_umt5-xxl-enc-bf16.pth"
WORDS = "a the red fox runs through fresh snow at dawn café naïve 雪 狐狸 12.5% < / s > x2".split()
PROMPTS = ["the red fox runs at dawn", "naïve 狐狸 café 12.5%", "snow ☃☃ fox", "x² foxes"]


@pytest.fixture(scope="module")
def spiece():
    """With umT5's special tokens, and a normalizer that turns ² into 2."""
    draw, model = random.Random(0), io.BytesIO()
    sentences = (" ".join(draw.choices(WORDS, k=8)) for _ in range(200))
    special = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, vocab_size=64, hard_vocab_limit=False, minloglevel=2, **special
    )
    return model.getvalue()


@pytest.fixture
def folder(tmp_path):
    """A model with no tokenizer."""
    folder = write_checkpoint("longlive2-tiny-4heads", tmp_path / "model")
    (folder / "google/umt5-xxl/tokenizer.json").unlink()
    return folder


def take_encoder(folder):
    state = torch.load(folder / ENCODER)
    (folder / ENCODER).unlink()
    return state


def assert_tokenizes(folder, spiece, prompts=PROMPTS, **options):
    model, reference = rillet.load(folder, device="cpu", parts=[], **options), SentencePieceProcessor(model_proto=spiece)
    for prompt in prompts:
        assert model.run("encode_text", prompt=prompt)["ids"].tolist() == [*reference.encode(prompt), 1], prompt
    *ids, _ = model.run("encode_text", prompt="a </s> fox <s>")["ids"].tolist()
    assert reference.decode(ids) == "a </s> fox <s>"


def test_a_spiece_model_serves_in_the_folder_and_outside_and_is_packed(folder, spiece, tmp_path):
    outside = tmp_path / "spiece.model"
    outside.write_bytes(spiece)
    assert_tokenizes(folder, spiece, tokenizer_file=str(outside))
    run(BUILD / "rillet", "pack", folder, "--device=cpu", "--set", f"tokenizer_file={outside}", "-o", tmp_path / "packed")
    outside.rename(folder / "google/umt5-xxl/spiece.model")
    assert_tokenizes(folder, spiece)
    assert_tokenizes(tmp_path / "packed", spiece)


def test_comfyuis_encoder_holds_its_tokenizer(folder, spiece, tmp_path):
    tensor = torch.frombuffer(bytearray(spiece), dtype=torch.uint8)
    save_file(take_encoder(folder) | {"spiece_model": tensor}, folder / "umt5_xxl_fp16.safetensors")
    assert_tokenizes(folder, spiece)
    run(BUILD / "rillet", "pack", folder, "--device=cpu", "-o", tmp_path / "packed")
    assert_tokenizes(tmp_path / "packed", spiece)


def test_a_gguf_encoder_holds_its_tokenizer(folder, spiece):
    reference = SentencePieceProcessor(model_proto=spiece)
    ids = range(reference.vocab_size())

    def add_tokenizer(writer):
        writer.add_tokenizer_model("t5")
        writer.add_token_list([reference.id_to_piece(id) for id in ids])
        writer.add_token_scores([reference.get_score(id) for id in ids])
        writer.add_token_types([2 if reference.is_unknown(id) else 3 if reference.is_control(id) else 1 for id in ids])
        writer.add_add_space_prefix(True)

    tensors = {name: (tensor.float().numpy(), None) for name, tensor in take_encoder(folder).items()}
    write_gguf(folder / "umt5-xxl-encoder-F32.gguf", tensors, add_tokenizer)
    assert_tokenizes(folder, spiece, [prompt for prompt in PROMPTS if "²" not in prompt])


def test_a_missing_or_damaged_tokenizer_is_named(folder, spiece):
    with pytest.raises(rillet.NotFoundError, match=r"holds no tokenizer.*`tokenizer_file`"):
        rillet.load(folder, device="cpu")
    (folder / "spiece.model").write_bytes(spiece[:100])
    with pytest.raises(rillet.BadFileError, match=r"spiece\.model"):
        rillet.load(folder, device="cpu")


def test_a_control_token_in_a_prompt_is_text(tmp_path):
    model = rillet.load(write_checkpoint("longlive2-tiny-4heads", tmp_path), device="cpu", parts=[])
    ids = model.run("encode_text", prompt="a </s> b <pad> c <s>")["ids"]
    assert ids[-1] == 1 and not np.isin(ids[:-1], [0, 1, 2]).any()
