"""Grouped matrix products (grouped GEMM): each expert's rows times that expert's weights."""
