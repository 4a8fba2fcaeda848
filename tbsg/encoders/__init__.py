"""Pretrained text and image towers in PyTorch."""
