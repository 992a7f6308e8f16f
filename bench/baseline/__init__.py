"""LongLive 2.0's block and Wan 2.2's decoder in plain PyTorch, to measure rillet against."""
