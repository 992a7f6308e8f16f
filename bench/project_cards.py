"""Projects LongLive's speed in INT8 on GeForce cards, from its counted work and a profile of an H100 that acts as sm_86.

A kernel on the tensor cores is taken to reach the same share of each card's peak as it does of the H100's peak for
`mma.sync`. Every other kernel is taken to be bound by memory, and its time is scaled by the bandwidths."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from profile_kernels import ROOT, STEPS, Library, Times, kernel_times, profile_wan


@dataclass
class Card:
    # Dense peaks in TOP/s, bf16 with f32 sums, and GB/s.
    int8: float
    bf16: float
    bandwidth: float


# The H100's peaks are those of `mma.sync` with no loads. The others are NVIDIA's published ones.
H100 = Card(1330, 661, 3350)
CARDS = {"RTX 3090": Card(284, 71, 936), "RTX 4090": Card(660, 165, 1008), "RTX 5090": Card(838, 210, 1792)}


@dataclass
class Work:
    """Operations on the tensor cores, two for each product."""

    int8: float = 0
    bf16: float = 0

    def ms_at_peak(self, card: Card) -> float:
        return (self.int8 / card.int8 + self.bf16 / card.bf16) / 1e9


@dataclass
class Model:
    recipe: str
    width: int
    ffn_width: int
    # The latent frames of a block and of the KV cache, and the tokens of each.
    block: int
    window: int
    frame_tokens: int
    # The decoder's last width, and whether each upsampling halves the width, as in Wan 2.1.
    decoder_width: int
    narrows: bool
    layers: int = 30
    # A recipe that has the TAEHV for this model's latents, and decodes one latent frame at a time.
    taehv_recipe: str | None = None

    def linears(self) -> Work:
        """A block's steps and its clean pass, which stops at the last layer's keys."""
        # Self-attention's Q, K, V and O, cross-attention's Q and O, and the MLP.
        weights = (6 * self.width + 2 * self.ffn_width) * self.width * ((STEPS + 1) * self.layers - 1) + 2 * self.width**2
        return Work(int8=2 * self.block * self.frame_tokens * weights)

    def attention(self) -> Work:
        return Work(int8=4 * self.block * self.window * self.frame_tokens**2 * self.width * ((STEPS + 1) * self.layers - 1))

    def convolutions(self) -> Work:
        """The decoder's residual, temporal and upsampling convolutions."""
        work, widths = Work(), [self.decoder_width * factor for factor in (4, 4, 4, 2, 1)]
        for stage, (frames, next_frames) in enumerate([(1, 2), (2, 4), (4, 4), (4, 0)]):
            pixels, width = self.block * 4 * self.frame_tokens * 4**stage, widths[stage + 1]
            first = widths[stage] // (2 if self.narrows and stage else 1)
            # The first stage's count includes the middle block's four.
            for inputs in [first] + [width] * (5 if stage else 9):
                operations = 2 * pixels * frames * 27 * inputs * width
                if inputs >= 128:
                    # Winograd's F(2, 3) takes two thirds of the products of a pair of frames.
                    work.int8 += operations * (2 / 3 if frames > 1 else 1)
                else:
                    work.bf16 += operations
            work.bf16 += 2 * pixels * frames * 3 * width * 2 * width if stage < 2 else 0
            work.bf16 += 2 * pixels * next_frames * 16 * width * width // (2 if self.narrows else 1)
        return work

    def taehv_convolutions(self) -> Work:
        """Those of the TAEHV decoder, for one latent frame."""
        work = Work()
        for stage, (width, next_width, frames, next_frames) in enumerate([(256, 128, 1, 1), (128, 64, 1, 2), (64, 64, 2, 4)]):
            # Three MemBlocks, then TGrow and the upsampling convolution.
            products = frames * 3 * 36 * width**2 + next_frames * (width**2 + 16 * width * next_width)
            work.bf16 += 2 * 4 * self.frame_tokens * 4**stage * products
        return work


MODELS = {
    "1.3B at 832x480": Model(
        "full-longlive1-1.3b", 1536, 8960, 3, 12, 1560, 96, narrows=True, taehv_recipe="full-causal-forcing-1.3b"
    ),
    "5B at 1280x704": Model("full-longlive2-5b", 3072, 14336, 8, 32, 880, 256, narrows=False),
}


def project(stage: str, times: Times, counted: dict[str, Work], bandwidth: float) -> dict[str, float]:
    """Each card's ms for a stage, in which `counted` has the work of the kernels that run on the tensor cores."""
    measured = {kernel: sum(sum(each) for (name, _), each in times.items() if name == kernel) for kernel in counted}
    rest = sum(map(sum, times.values())) - sum(measured.values())
    shares = {kernel: work.ms_at_peak(H100) / measured[kernel] for kernel, work in counted.items()}
    for kernel, work in counted.items():
        operations = f"{work.int8 / 1e12:.3g} T in INT8 and {work.bf16 / 1e12:.3g} T in bf16"
        print(f"  {stage}, {kernel}: {operations}; {measured[kernel]:.0f} ms, {shares[kernel]:.0%} of the peak")
    print(f"  {stage}, the rest: {rest:.0f} ms")
    return {
        name: sum(work.ms_at_peak(card) / shares[kernel] for kernel, work in counted.items()) + rest * bandwidth / card.bandwidth
        for name, card in CARDS.items()
    }


def measure(rillet: Library, recipe: str, **options: str) -> dict[str, Times]:
    stages: dict[str, Times] = {}

    def keep(stage: str, block: Callable[[], None], warm_up: int) -> None:
        stages[stage] = kernel_times(block, warm_up)

    runtime = rillet.make("runtime_create", rillet.options(device="cuda", graphs=False, act_as="sm_86"), None)
    folder = bytes(ROOT / "bench/recipes" / recipe)
    profile_wan(rillet, rillet.make("model_load", runtime, folder, rillet.options(precision="int8", **options)), keep)
    return stages


def report(model: Model, denoising: dict[str, float], decoding: dict[str, float]) -> None:
    for card in CARDS:
        rate = 4000 * model.block / (denoising[card] + decoding[card])
        print(f"  {card}: {denoising[card]:.0f} + {decoding[card]:.0f} ms a block, {rate:.1f} frames a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, default=ROOT / "target/release/librillet.so")
    parser.add_argument("--bandwidth", type=float, default=H100.bandwidth, help="this GPU's GB/s; an H200 has 4800")
    arguments = parser.parse_args()
    rillet = Library(arguments.library)
    for title, model in MODELS.items():
        print(title)
        stages = measure(rillet, model.recipe)
        products = {"gemm_mma": model.linears(), "attention_mma_8bit": model.attention()}
        denoising = project("denoising", stages["denoising"], products, arguments.bandwidth)
        decoding = project("decoding", stages["decoding"], {"gemm_mma": model.convolutions()}, arguments.bandwidth)
        report(model, denoising, decoding)
        if model.taehv_recipe:
            print(f"{title}, with TAEHV")
            times = measure(rillet, model.taehv_recipe, vae_file="taew2_1.pth")["decoding"]
            frame = project("decoding a latent frame", times, {"gemm_mma": model.taehv_convolutions()}, arguments.bandwidth)
            report(model, denoising, {card: model.block * ms for card, ms in frame.items()})


if __name__ == "__main__":
    main()
