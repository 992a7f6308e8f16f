model_kwargs:
  timestep_shift: 1
  num_frame_per_block: 2
  local_attn_size: 4
data:
  image_or_video_shape: [1, 16, 24, 8, 8]
inference:
  sampling_steps: 4
  sink_size: 0
  # The model was not trained on shots.
  scene_cut_prefix: ""
  # With more noise than this, the model leaves an input video's path for its own.
  strength: 0.3
