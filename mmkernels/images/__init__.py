"""Decoding of images and video, and global-local splitting."""
