"""BAGEL from real files, against the tokenizers package and the PyTorch baseline."""

import json
import shutil

import pytest
import torch
from baseline import recipe
from baseline.bagel import Transformer, guide
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from support import GOLDEN, refusal, relative_error, replay, replay_folder, write_checkpoint
from tokenizers import Tokenizer

MODEL, CASES = GOLDEN / "bagel/checkpoints/tiny", GOLDEN / "bagel/cases"
TEXTS = [
    "A red fox sleeps under the old stone bridge.",
    "It's 2048 metres; THEY'RE painting...\n\n   the  windows\t \r\n",
    "café cafe\u0301 naïve 小溪山水 🙂🦊👩‍🔧 Привет",
    '<|im_start|>user\nfn main() { println!("{}", 1e-3); }<|im_end|> <think>',
    "\x01\x7f\xa0\xad ",
]


def small_tokenizer():
    return Tokenizer.from_file(str(MODEL / "files/tokenizer.json"))


@pytest.mark.parametrize("files", [["tokenizer.json"], ["vocab.json", "merges.txt", "tokenizer_config.json"]])
def test_a_real_vocabulary(tmp_path, files):
    def fetch(name):
        return hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)

    model = shutil.copytree(MODEL, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "vocab*", "merges*"))
    for name in files:
        shutil.copy(fetch(name), model / "files" / name)
    theirs = Tokenizer.from_file(fetch("tokenizer.json"))
    if "vocab.json" in files:
        # Those files do not say how to split a text, so it is done in Qwen2's way.
        theirs.normalizer, theirs.pre_tokenizer = small_tokenizer().normalizer, small_tokenizer().pre_tokenizer
    ids = [theirs.encode(text, add_special_tokens=False).ids for text in TEXTS]
    out = replay(model, "tokenize", {"texts": TEXTS}, {}, "bagel")
    assert [out[f"ids.{index}"].tolist() for index in range(len(TEXTS))] == ids

    ids += [list(range(theirs.get_vocab_size() + 3)), ids[2][::-1]]
    out = replay(model, "detokenize", {"ids": ids}, {}, "bagel")
    assert [bytes(out[f"text.{index}"].tolist()).decode() for index in range(len(ids))] == theirs.decode_batch(ids, False)


def worst_error(name, model):
    out, expected = replay_folder(CASES / name, model), load_file(CASES / name / "expected.safetensors")
    outputs = json.loads((CASES / name / "case.json").read_text())["outputs"]
    return max(relative_error(out[key], expected[key]) for key in outputs)


def test_a_fine_tune_in_shards_with_fewer_files(tmp_path):
    model = write_checkpoint(MODEL, tmp_path)
    assert worst_error("edit", model) < 1e-4
    state = load_file(model / "ema.safetensors")
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(state)}
    for shard in set(places.values()):
        save_file({name: tensor.float() for name, tensor in state.items() if places[name] == shard}, model / shard)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for name in ["ema.safetensors", "llm_config.json", "vit_config.json", "tokenizer.json"]:
        (model / name).unlink()
    assert max(worst_error(name, model) for name in ["edit", "tokenize"]) < 1e-4

    (model / "ae.safetensors").unlink()
    assert worst_error("understand", model) < 1e-4
    assert "has no ae.safetensors" in refusal("image", "-m", model, "-p", "a", "-o", tmp_path / "out.png")


def test_the_baseline_does_the_same_work():
    transformer = Transformer(
        recipe.load(MODEL, "ema.safetensors", "cpu", torch.float32), json.loads((MODEL / "files/llm_config.json").read_text())
    )
    ids, contexts = small_tokenizer().encode("<|im_start|>A fox.<|im_end|>").ids, [transformer.empty(), transformer.empty()]
    transformer.append(contexts[0], ids)
    noise, places = torch.randn(6, 64, generator=torch.manual_seed(0)), torch.tensor([0, 1, 2, 12, 13, 14])
    marks = small_tokenizer().encode("<|vision_start|><|vision_end|>").ids
    params = {"items": [{"text": "A fox."}], "height": 32, "width": 48, "steps": 2, "cfg_img_scale": 1}
    latent = noise - guide(transformer.velocities(contexts, marks, noise, places, 1), 4)
    assert relative_error(latent, replay(MODEL, "image", params, {"noise": noise}, "bagel")["latent"]) < 1e-4

    ours = replay(MODEL, "text", {"items": params["items"], "max_tokens": 3}, {}, "bagel")
    logits = torch.stack([transformer.append(contexts[0], [token]) for token in [ids[0], *ours["tokens"].tolist()[:-1]]])
    assert relative_error(logits, ours["logits"]) < 1e-4
