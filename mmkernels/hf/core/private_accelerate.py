"""What mmkernels needs of accelerate that has no public name."""

WRAPPED_FORWARD = "_old_forward"  # where a device hook keeps the forward that it calls


def has_device_hook(owner: object) -> bool:
    return "_hf_hook" in vars(owner)
