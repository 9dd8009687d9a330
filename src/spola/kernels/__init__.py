"""One folder for each operation, with its PyTorch reference and its native and Triton forms."""
