"""Runs at the start of each Python process on the null GPU, which has no cuDNN."""

import torch

torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
