"""LoRA: adapters on linear layers and experts, and PEFT's files."""
