"""The reference of options and `rillet info` list what a family takes, and nothing else."""

import functools
import itertools
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import rillet
from support import BUILD, GOLDEN, ROOT, run

pytestmark = pytest.mark.usefixtures("built_library")

MODELS = {"wan": "longlive2-tiny", "bagel": "tiny", "lance": "tiny", "hunyuan": "tiny", "flood": "flood-tiny"}
CORE = json.loads((ROOT / "src/schema.json").read_text())
# For each shared option that a family might refuse, a load that uses it. Those of several ranks get two.
USES = {name: {name: 2} for name in CORE["load"] if name.endswith("_ranks")} | {
    "split_experts": {"split_experts": True},
    "split_weights": {"split_weights": True},
    "fp8_parts": {"precision": "fp8", "fp8_parts": ["linears"]},
}
# What a task's option needs beside it.
COMPANIONS = {
    "warp_denoising_step": {"sample_solver": "renoise"},
    "auto_size": {"width": None, "height": None, "bot_task": "recaption"},
}
GROUPS = itertools.count()


def folder(family):
    return GOLDEN / family / "checkpoints" / MODELS[family]


@pytest.fixture(scope="module")
def reference():
    return run(sys.executable, ROOT / "tools/options_reference.py", BUILD / "rillet").decode()


def loads(family, options):
    ranks = 2 if any(name.endswith("_ranks") or name.startswith("split_") for name in options) else 1
    group = {"ranks": ranks, "ranks_id": f"options {next(GROUPS)}", "threads": 1}

    def as_rank(rank):
        try:
            rillet.Runtime(device="cpu", rank=rank, **group).load(folder(family), parts=[], **options)
        except (rillet.UnsupportedError, rillet.InvalidArgumentError):
            return False
        return True

    with ThreadPoolExecutor(ranks) as pool:
        return all(list(pool.map(as_rank, range(ranks))))


def companions(option, task):
    return {name: value for name, value in COMPANIONS.get(option, {}).items() if name in task["options"]}


def test_each_shared_option_is_described_once(reference):
    for name in CORE["load"].keys() - {"parts"} | CORE["adapters"].keys() | CORE["decoder"].keys():
        option = (CORE["load"] | CORE["adapters"] | CORE["decoder"])[name]
        assert len(re.findall(rf"^\| `{name}` .* {re.escape(option['help'])} \|$", reference, re.MULTILINE)) == 1, name


@pytest.mark.parametrize("family", MODELS)
def test_an_option_of_loading_is_listed_if_and_only_if_the_family_takes_it(reference, family):
    section = reference.split(f"\n## {family}\n")[1].split("\n### ")[0]
    info = run(BUILD / "rillet", "info", folder(family), "--device=cpu").decode()
    for name, options in USES.items():
        assert (f"`{name}`" in section) == (f"\n  {name}: " in info) == loads(family, options), name
    shown = re.search(r"^  precision: (\S+)", info.split("Options of loading")[1], re.MULTILINE)[1].split("|")
    for choice in CORE["load"]["precision"]["choices"]:
        listed = not re.search(rf"`precision` \(but not [^)]*`{choice}`", section)
        assert listed == (choice in shown) == loads(family, {"precision": choice}), choice


@pytest.mark.parametrize("family", MODELS)
def test_only_a_decoder_that_shares_its_tiles_lists_across_ranks(reference, family):
    section = reference.split(f"\n## {family}\n")[1].split("\n## ")[0]
    info = run(BUILD / "rillet", "info", folder(family), "--device=cpu").decode()
    assert ("`across_ranks`" in section) == ("across_ranks: " in info) == (family == "hunyuan")


@pytest.mark.parametrize("family", MODELS)
def test_no_listed_switch_or_choice_of_a_task_is_refused(family):
    model, tried = rillet.load(folder(family), device="cpu", parts=[]), 0
    small = {"prompt": "a", "system_prompt": "", "width": 32, "height": 32, "pixel_frames": 5}
    for name, task in model.describe()["schema"]["tasks"].items():
        create = {"sampler": functools.partial(model.sampler, name), "decoder": model.decoder, "cache": model.cache}
        request = {key: value for key, value in small.items() if key in task["options"]}
        for key, option in task["options"].items() if task["kind"] in create else ():
            for value in option.get("choices", [False, True] if option["type"] == "bool" else []):
                create[task["kind"]](**request | companions(key, task) | {key: value})
                tried += 1
    assert tried >= 6
