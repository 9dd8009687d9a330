"""The largest inputs that Spola takes. docs/limits.md states them."""

GLOBAL_BATCH = 1 << 20
"""Samples in a step."""
SEQ_LEN = 1 << 22
"""Tokens in a sample."""
STEP_TOKENS = 1 << 31
"""Tokens in a step, over all ranks."""
COUNT = 10**18
"""Steps, epochs, and samples to preview."""
LORA_RANK = 1 << 16
TIMEOUT_SECONDS = 10**7
LOCAL_RANKS = 1 << 10
"""Ranks that one command starts."""
PLANNED_RANKS = 1 << 17
"""Ranks of a dry run or a drawn plan, which start no process."""
STRIDED_BLOCKS = 1 << 20
"""Blocks into which strided shards cut one tensor, over all ranks."""
