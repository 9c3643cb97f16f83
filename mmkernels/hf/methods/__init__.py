"""The papers' methods. merger, experts, prompt_cls and positions each check, install and remove one of them."""
