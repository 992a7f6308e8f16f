"""Gives one parser mutations of the files in a folder: `fuzzing.py TARGET FOLDER SECONDS`.

A panic, a crash, a hang or runaway memory ends it with a failure, and leaves the input in the folder as `input`.
"""

import collections
import faulthandler
import io
import itertools
import json
import random
import re
import struct
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import rillet
import xxhash

GOLDEN = Path(__file__).parents[1] / "golden"
MODELS = {"wan": "longlive2-tiny", "bagel": "tiny", "hunyuan": "tiny", "flood": "flood-tiny", "lance": "tiny"}
LEAST_INPUTS, PATIENCE_SECONDS, MOST_RESIDENT_KIB = 300, 60, 2 << 20
NUMBERS = [0, 1, 2, 3, 7, 29, 30, 31, 255, 256, 65535, 2**31 - 1, 2**32, 2**40, 2**62, 2**63 - 1, -1]
WORDS = [b"\n", b"\r\n", b"\0", b"\xff\xfe", b"\xef\xbb\xbf", b'"', b",", b";", b":", b"[" * 200, b"nan", b"1e308", b"-"]

rng = random.Random(0)


def mutate_bytes(data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        # Headers come first.
        at, other = (int(len(data) * rng.random() ** 2) for _ in range(2))
        span, width = rng.choice([1, 2, 8, 64]), rng.choice([1, 2, 4, 8])
        digits = re.compile(rb"[0-9.]+").search(data, at)
        start, end, new = rng.choice(
            [
                (at, at + 1, rng.randbytes(1)),
                (at, at + width, rng.choice(NUMBERS).to_bytes(8, "little", signed=True)[:width]),
                (*(digits.span() if digits else (at, at)), b"%d" % rng.choice(NUMBERS)),
                (at, at, data[other : other + span] * rng.choice([1, 1, 300])),
                (at, at, rng.choice(WORDS)),
                (at, rng.choice([at + span, at + span, len(data)]), b""),
            ]
        )
        data[start:end] = new
    return bytes(data)


def mutate_pickle(data):
    if rng.random() < 0.2:
        return mutate_bytes(data)
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(changed := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, mutate_bytes(old.read(name)) if name.endswith("data.pkl") else old.read(name))
    return changed.getvalue()


def places(node):
    for key in node if isinstance(node, dict) else range(min(len(node), 6)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def mutate_state(data):
    """The checksums are made right again, so that what lies behind them is reached."""
    if rng.random() < 0.05:
        return mutate_bytes(data)
    (length,) = struct.unpack_from("<Q", data, 16)
    header, tensors = json.loads(data[24 : 24 + length]), data[24 + length + 16 : -16]
    for _ in range(rng.choice([1, 1, 2])):
        everywhere = list(places(header["state"])) or [(header, "state")]
        leaves = [(node, key) for node, key in everywhere if not isinstance(node[key], dict)] or everywhere
        node, key = rng.choice(rng.choice([everywhere, leaves]))
        match node[key]:
            case bool(value):
                node[key] = not value
            case int(value):
                node[key] = rng.choice([value + 1, value - 1, 2 * value, *NUMBERS])
            case list(items) if items:
                node[key] = rng.choice([items[1:], items[:-1], items + items[:1], items[::-1], []])
            case _:
                other, name = rng.choice(everywhere)
                node[key] = json.loads(json.dumps(rng.choice([other[name], "null"])))
    if tensors and rng.random() < 0.2:
        at = rng.randrange(len(tensors)) // 4 * 4
        tensors = tensors[:at] + rng.choice(NUMBERS).to_bytes(8, "little", signed=True)[:4] + tensors[at + 4 :]
    text = json.dumps(header).encode()
    data = data[:16] + struct.pack("<Q", len(text)) + text
    for more in tensors, b"":
        data += xxhash.xxh3_128_intdigest(data).to_bytes(16, "little") + more
    return data


def use_state(model, name, path):
    family, task, kind = re.fullmatch(r"(\w+)-?(\w*)\.(\w+)", name).groups()
    loaded = getattr(model, f"load_{kind}")(path)
    loaded.fork().describe()
    if kind == "decoder":
        loaded.push(np.zeros((1, 48, 1, 1), np.float32))
        loaded.take()
    elif kind == "sampler":
        for step in itertools.islice(loaded, 3):
            if step.ready:
                loaded.read(step.ready)
    else:
        task, option = {"wan": ("stream", "cache"), "flood": ("motion", "snapshot")}.get(family, ("text", "context"))
        size = {"width": 32, "height": 32, "num_frame_per_block": 2, "local_attn_size": 6, "sink_size": 2}
        more = {"wan": size, "flood": {"window": 60}, "hunyuan": {"system_prompt": ""}}.get(family, {})
        model.sampler(task, prompt="a", **{option: loaded}, **more).step()


def peak_resident_kib():
    """`getrusage` would also count the peak of the process that started this one."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main(target, folder, seconds):
    runtime = rillet.Runtime(device="cpu", threads=1, memory_budget=500_000_000)
    folders = {family: GOLDEN / family / "checkpoints" / name for family, name in MODELS.items()}
    models = {family: runtime.load(path, parts=[]) for family, path in folders.items()}
    models["wan"] = runtime.load(folders["wan"], parts=["network"], vae_file="MG-LightVAE.pth")

    def adapt(name, path):
        models["wan"].derive(lora=[{"file": path}])

    def read_prompts(name, path):
        if name.startswith("flood"):
            return models["flood"].run("read_prompts", file=path, frames=300)
        return models["wan"].run("read_prompts", path=path, pixel_frames=125)

    mutate, use = {
        "pickle": (mutate_pickle, adapt),
        "gguf": (mutate_bytes, adapt),
        "state": (mutate_state, lambda name, path: use_state(models[re.match(r"[a-z]+", name)[0]], name, path)),
        "prompts": (mutate_bytes, read_prompts),
        "path": (mutate_bytes, lambda name, path: models["flood"].run("plan_path", file=path)),
    }[target]
    originals = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
    for name in originals:
        use(name, folder / name)

    outcomes, end = collections.Counter(), time.monotonic() + seconds
    while outcomes.total() < LEAST_INPUTS or time.monotonic() < end:
        name = rng.choice(list(originals))
        path = folder / f"input{Path(name).suffix}"
        path.unlink(missing_ok=True)
        path.write_bytes(mutate(originals[name]))
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
        try:
            use(name, path)
            outcomes["accepted"] += 1
        except rillet.Error as error:
            # A load reports a family's fault as the file's, so the message tells a panic.
            assert not isinstance(error, rillet.InternalError) and not re.search(r"\.rs:\d+", str(error)), name
            outcomes["refused"] += 1
        assert peak_resident_kib() < MOST_RESIDENT_KIB, name
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
