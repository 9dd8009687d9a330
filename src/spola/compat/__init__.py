"""Every private or version-dependent name of torch, transformers and fsspec. tests/compat checks each."""
