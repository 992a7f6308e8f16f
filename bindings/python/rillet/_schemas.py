"""The options of the bundled families, for type checkers. `make reference` generates this from their schemas."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

import numpy as np

if TYPE_CHECKING:
    from ._cache import Cache

Bool: TypeAlias = "bool | np.bool_"
Int: TypeAlias = "int | np.integer[Any]"
Float: TypeAlias = "float | Int | np.floating[Any]"
String: TypeAlias = "str | os.PathLike[str]"
List: TypeAlias = Sequence[Any]
Map: TypeAlias = Mapping[str, Any]
# Any array library's array, a Pillow image or a path.
Tensor: TypeAlias = object
CacheHandle: TypeAlias = "Cache"


class RuntimeOptions(TypedDict, total=False):
    act_as: String | None
    alone: Bool | None
    attention_backend: String | None
    cuda_context: Int | None
    cuda_stream: Int | None
    device: String | None
    failing_allocation: Int | None
    graphs: Bool | None
    kernel_cache: String | None
    library_products: Bool | None
    log_level: String | None
    memory_budget: Int | None
    nccl_comm: Int | None
    plugins: List | None
    precompile: Bool | None
    prefix_cache_bytes: Int | None
    profile: Bool | None
    rank: Int | None
    ranks: Int | None
    ranks_id: String | None
    ranks_timeout: Float | None
    stream_priority: Int | None
    strict_memory_plan: Bool | None
    threads: Int | None


class LoadOptions(TypedDict, total=False):
    bf16_layers: List | None
    compare_layers: Bool | None
    config: String | None
    expert_bits: Int | None
    family: String | None
    fp8_parts: List | None
    generation_config: Map | None
    guidance_ranks: Int | None
    image_encoder_file: String | None
    int8_parts: List | None
    lora: List | None
    low_noise_file: String | None
    max_context: Int | None
    parts: List | None
    precision: String | None
    preset: String | None
    released_lora: Bool | None
    ring_ranks: Int | None
    split_experts: Bool | None
    split_weights: Bool | None
    stream_layers: Bool | None
    stream_text_encoder: Bool | None
    streams_per_pass: Int | None
    tensor_ranks: Int | None
    text_cache_tokens: Int | None
    text_encoder_file: String | None
    tokenizer_file: String | None
    ulysses_ranks: Int | None
    use_ema: Bool | None
    vace_file: String | None
    vae_encoder_file: String | None
    vae_file: String | None
    vit_file: String | None
    weights: String | None


class RuntimeAndLoadOptions(RuntimeOptions, LoadOptions):
    pass


class DeriveOptions(TypedDict, total=False):
    lora: List | None
    tensors: Map | None


class SamplerOptions(TypedDict, total=False):
    adaptive_strength: Bool | None
    allow_control_tokens: Bool | None
    auto_size: Bool | None
    bot_task: String | None
    boundary_ratio: Float | None
    cache: CacheHandle | Map | None
    cache_frames: Int | None
    cache_salt: String | None
    cfg_img_scale: Float | None
    cfg_interval: List | None
    cfg_scale: Float | None
    cfg_text_scale: Float | None
    conditioning: Tensor | None
    context: CacheHandle | None
    context_noise: Float | None
    control_mask: Tensor | None
    control_scale: Float | None
    control_video: Tensor | None
    cot_text: String | None
    denoising_step_list: List | None
    denoising_step_list_first_chunk: List | None
    do_sample: Bool | None
    drop_think: Bool | None
    flow_shift: Float | None
    forced_tokens: List | None
    fps: Float | None
    frames: Int | None
    frozen: List | None
    guidance_scale: Float | None
    guidance_scale_2: Float | None
    height: Int | None
    image: Tensor | None
    independent_first_frame: Bool | None
    infer_align_image_size: Bool | None
    initial_latents: Tensor | None
    inputs: List | None
    items: List | None
    keep_hidden_states: Bool | None
    keep_logits: Bool | None
    last_image: Tensor | None
    local_attn_size: Int | None
    lora_strengths: List | None
    max_new_tokens: Int | None
    max_pixels: Int | None
    max_tokens: Int | None
    multi_shot_rope_offset: Float | None
    multi_shot_sink: Bool | None
    negative: String | None
    negative_cache: CacheHandle | None
    negative_embeds: Tensor | None
    negative_prompt: String | None
    no_image_context: CacheHandle | None
    no_text_context: CacheHandle | None
    noise: Tensor | None
    null_embeds: Tensor | None
    num_frame_per_block: Int | None
    offsets: Tensor | None
    pixel_frames: Int | None
    precision: String | None
    prompt: String | None
    prompt_embeds: Tensor | None
    prompt_interpolation: String | None
    prompt_weights: List | None
    prompts: List | None
    qk_quant_ratio: Float | None
    recache: String | None
    reference_images: Tensor | None
    renoise: Tensor | None
    renorm: String | None
    renorm_min: Float | None
    reset_history: Bool | None
    roots: Tensor | None
    sample_solver: String | None
    sampling_steps: Int | None
    scene_cut_prefix: String | None
    schedule: String | None
    sde: Map | None
    seed: Int | None
    separate_advance: Bool | None
    shift: Float | None
    shot_clean_recache: Bool | None
    sigmas: List | None
    sink_size: Int | None
    skip_clean_pass: Bool | None
    snapshot: CacheHandle | None
    source_noise: Tensor | None
    start: Map | None
    step_noise: Tensor | None
    steps: Int | None
    stop_tokens: List | None
    strength: Float | None
    system: String | None
    system_prompt: String | None
    t_scale: Float | None
    temperature: Float | None
    temporal_offset: Float | None
    text_buckets: List | None
    think: Map | None
    timestep_shift: Float | None
    top_k: Int | None
    top_p: Float | None
    trajectory: Bool | None
    transition_blocks: Int | None
    use_graph: Bool | None
    use_relative_rope: Bool | None
    use_system_prompt: String | None
    vae_resolution: Int | None
    vae_seed: Int | None
    vae_size: List | None
    video: Tensor | None
    vit_padding: String | None
    vit_resolution: Int | None
    vit_size: List | None
    warp_denoising_step: Bool | None
    width: Int | None
    window: Int | None


class Updates(TypedDict, total=False):
    adaptive_strength: Bool | None
    close_block: Bool | None
    control_latents: Tensor | None
    control_mask: Tensor | None
    control_scale: Float | None
    control_video: Tensor | None
    cut: Bool | None
    denoising_step_list: List | None
    guidance_scale: Float | None
    inputs: List | None
    latent: Tensor | None
    log_prob: Float | None
    lora_strengths: List | None
    path: Tensor | None
    prompt: String | None
    prompt_embeds: Tensor | None
    prompt_interpolation: String | None
    prompt_weights: List | None
    prompts: List | None
    replan_text: Bool | None
    restart: Bool | None
    roots: Tensor | None
    sampling_steps: Int | None
    seed: Int | None
    snapshot: CacheHandle | None
    step: Int | None
    strength: Float | None
    transition_blocks: Int | None
    velocity: Tensor | None
    video: Tensor | None
    video_latents: Tensor | None
    video_motion: Tensor | None


class VideoOptions(TypedDict, total=False):
    adaptive_strength: Bool | None
    allow_control_tokens: Bool | None
    boundary_ratio: Float | None
    cache: CacheHandle | Map | None
    cache_frames: Int | None
    cache_salt: String | None
    cfg_interval: List | None
    cfg_text_scale: Float | None
    conditioning: Tensor | None
    context: CacheHandle | None
    context_noise: Float | None
    control_mask: Tensor | None
    control_scale: Float | None
    control_video: Tensor | None
    denoising_step_list: List | None
    denoising_step_list_first_chunk: List | None
    fps: Float | None
    guidance_scale: Float | None
    guidance_scale_2: Float | None
    height: Int | None
    image: Tensor | None
    independent_first_frame: Bool | None
    initial_latents: Tensor | None
    inputs: List | None
    items: List | None
    last_image: Tensor | None
    local_attn_size: Int | None
    lora_strengths: List | None
    multi_shot_rope_offset: Float | None
    multi_shot_sink: Bool | None
    negative_cache: CacheHandle | None
    negative_embeds: Tensor | None
    negative_prompt: String | None
    noise: Tensor | None
    num_frame_per_block: Int | None
    pixel_frames: Int | None
    prompt_embeds: Tensor | None
    prompt_interpolation: String | None
    prompt_weights: List | None
    prompts: List | None
    qk_quant_ratio: Float | None
    recache: String | None
    reference_images: Tensor | None
    renoise: Tensor | None
    renorm: String | None
    renorm_min: Float | None
    sample_solver: String | None
    sampling_steps: Int | None
    scene_cut_prefix: String | None
    seed: Int | None
    shift: Float | None
    shot_clean_recache: Bool | None
    sink_size: Int | None
    skip_clean_pass: Bool | None
    source_noise: Tensor | None
    steps: Int | None
    strength: Float | None
    system: String | None
    t_scale: Float | None
    temporal_offset: Float | None
    timestep_shift: Float | None
    transition_blocks: Int | None
    use_relative_rope: Bool | None
    vae_resolution: Int | None
    vae_seed: Int | None
    video: Tensor | None
    vit_resolution: Int | None
    warp_denoising_step: Bool | None
    width: Int | None


class PlayerOptions(TypedDict, total=False):
    adaptive_strength: Bool | None
    cache: CacheHandle | None
    cache_frames: Int | None
    conditioning: Tensor | None
    context_noise: Float | None
    control_mask: Tensor | None
    control_scale: Float | None
    control_video: Tensor | None
    denoising_step_list: List | None
    denoising_step_list_first_chunk: List | None
    guidance_scale: Float | None
    height: Int | None
    image: Tensor | None
    independent_first_frame: Bool | None
    initial_latents: Tensor | None
    inputs: List | None
    local_attn_size: Int | None
    lora_strengths: List | None
    multi_shot_rope_offset: Float | None
    multi_shot_sink: Bool | None
    negative_cache: CacheHandle | None
    negative_embeds: Tensor | None
    negative_prompt: String | None
    noise: Tensor | None
    num_frame_per_block: Int | None
    pixel_frames: Int | None
    prompt_embeds: Tensor | None
    prompt_interpolation: String | None
    prompt_weights: List | None
    prompts: List | None
    qk_quant_ratio: Float | None
    recache: String | None
    renoise: Tensor | None
    sample_solver: String | None
    sampling_steps: Int | None
    scene_cut_prefix: String | None
    seed: Int | None
    shot_clean_recache: Bool | None
    sink_size: Int | None
    skip_clean_pass: Bool | None
    strength: Float | None
    t_scale: Float | None
    temporal_offset: Float | None
    timestep_shift: Float | None
    transition_blocks: Int | None
    use_relative_rope: Bool | None
    video: Tensor | None
    warp_denoising_step: Bool | None
    width: Int | None


class ImageOptions(TypedDict, total=False):
    adaptive_strength: Bool | None
    allow_control_tokens: Bool | None
    auto_size: Bool | None
    bot_task: String | None
    boundary_ratio: Float | None
    cache: CacheHandle | Map | None
    cache_frames: Int | None
    cache_salt: String | None
    cfg_img_scale: Float | None
    cfg_interval: List | None
    cfg_text_scale: Float | None
    conditioning: Tensor | None
    context: CacheHandle | None
    context_noise: Float | None
    control_mask: Tensor | None
    control_scale: Float | None
    control_video: Tensor | None
    cot_text: String | None
    denoising_step_list: List | None
    denoising_step_list_first_chunk: List | None
    do_sample: Bool | None
    drop_think: Bool | None
    flow_shift: Float | None
    forced_tokens: List | None
    fps: Float | None
    frames: Int | None
    frozen: List | None
    guidance_scale: Float | None
    guidance_scale_2: Float | None
    height: Int | None
    image: Tensor | None
    independent_first_frame: Bool | None
    infer_align_image_size: Bool | None
    initial_latents: Tensor | None
    inputs: List | None
    items: List | None
    keep_hidden_states: Bool | None
    keep_logits: Bool | None
    last_image: Tensor | None
    local_attn_size: Int | None
    lora_strengths: List | None
    max_new_tokens: Int | None
    max_pixels: Int | None
    multi_shot_rope_offset: Float | None
    multi_shot_sink: Bool | None
    negative: String | None
    negative_cache: CacheHandle | None
    negative_embeds: Tensor | None
    negative_prompt: String | None
    no_image_context: CacheHandle | None
    no_text_context: CacheHandle | None
    noise: Tensor | None
    num_frame_per_block: Int | None
    pixel_frames: Int | None
    prompt_embeds: Tensor | None
    prompt_interpolation: String | None
    prompt_weights: List | None
    prompts: List | None
    qk_quant_ratio: Float | None
    recache: String | None
    reference_images: Tensor | None
    renoise: Tensor | None
    renorm: String | None
    renorm_min: Float | None
    sample_solver: String | None
    sampling_steps: Int | None
    scene_cut_prefix: String | None
    schedule: String | None
    sde: Map | None
    seed: Int | None
    separate_advance: Bool | None
    shift: Float | None
    shot_clean_recache: Bool | None
    sigmas: List | None
    sink_size: Int | None
    skip_clean_pass: Bool | None
    source_noise: Tensor | None
    step_noise: Tensor | None
    steps: Int | None
    strength: Float | None
    system: String | None
    system_prompt: String | None
    t_scale: Float | None
    temperature: Float | None
    temporal_offset: Float | None
    think: Map | None
    timestep_shift: Float | None
    top_k: Int | None
    top_p: Float | None
    trajectory: Bool | None
    transition_blocks: Int | None
    use_relative_rope: Bool | None
    use_system_prompt: String | None
    vae_resolution: Int | None
    vae_seed: Int | None
    vae_size: List | None
    video: Tensor | None
    vit_padding: String | None
    vit_resolution: Int | None
    vit_size: List | None
    warp_denoising_step: Bool | None
    width: Int | None


class TextOptions(TypedDict, total=False):
    allow_control_tokens: Bool | None
    auto_size: Bool | None
    bot_task: String | None
    cache_salt: String | None
    context: CacheHandle | None
    do_sample: Bool | None
    drop_think: Bool | None
    forced_tokens: List | None
    fps: Float | None
    image: Tensor | None
    infer_align_image_size: Bool | None
    items: List | None
    keep_hidden_states: Bool | None
    keep_logits: Bool | None
    max_new_tokens: Int | None
    max_pixels: Int | None
    max_tokens: Int | None
    seed: Int | None
    source_noise: Tensor | None
    stop_tokens: List | None
    system: String | None
    system_prompt: String | None
    temperature: Float | None
    top_k: Int | None
    top_p: Float | None
    use_system_prompt: String | None
    vae_resolution: Int | None
    vae_seed: Int | None
    vae_size: List | None
    video: Tensor | None
    vit_padding: String | None
    vit_resolution: Int | None
    vit_size: List | None


class DecoderOptions(TypedDict, total=False):
    across_ranks: Bool | None
    queue_pictures: Int | None
    resize: List | None
    tiled: Bool | None


class EncoderOptions(TypedDict, total=False):
    height: Int | None
    inputs: List | None
    queue_pictures: Int | None
    width: Int | None


class CacheOptions(TypedDict, total=False):
    cache_frames: Int | None
    cache_salt: String | None
    context_noise: Float | None
    fingerprints: Tensor | None
    for_task: String | None
    height: Int | None
    items: List | None
    keys: Tensor | None
    local_attn_size: Int | None
    max_pixels: Int | None
    model: String | None
    multi_shot_rope_offset: Float | None
    multi_shot_sink: Bool | None
    noises: Tensor | None
    num_frame_per_block: Int | None
    picture_size: List | None
    pictures: Tensor | None
    pixels: Tensor | None
    position: Int | None
    positions: Tensor | None
    qk_quant_ratio: Float | None
    recache: String | None
    seed: Int | None
    shot_clean_recache: Bool | None
    sink_size: Int | None
    system: String | None
    t_scale: Float | None
    temporal_offset: Float | None
    tokens: Tensor | None
    use_relative_rope: Bool | None
    vae_resolution: Int | None
    vae_seed: Int | None
    vae_size: List | None
    values: Tensor | None
    vit_resolution: Int | None
    vit_size: List | None
    width: Int | None


class CacheUpdates(TypedDict, total=False):
    allow_control_tokens: Bool | None
    conditioning: Tensor | None
    cut: Bool | None
    for_editing: Bool | None
    fps: Float | None
    image: Tensor | None
    infer_align_image_size: Bool | None
    latents: Tensor | None
    noise: Tensor | None
    prompt: String | None
    prompt_embeds: Tensor | None
    seed: Int | None
    text: String | None
    video: Tensor | None
    vit_padding: String | None
