"""Each benchmark's flags. A class's docstring is its help, and the module of its name runs it."""

from dataclasses import dataclass
from typing import Literal, get_args

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]


@dataclass(frozen=True, kw_only=True)
class Options:
    json: bool = False
    """Print JSON in place of a table."""


@dataclass(frozen=True, kw_only=True)
class _OnAnyDevice:
    ranks: int | None = None
    """Local ranks: by default one for each GPU, or else two."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes GPUs if there are any."""


@dataclass(frozen=True, kw_only=True)
class _OfTraining:
    compile: bool = True
    """Also time the peer under torch.compile, which takes some minutes."""
    real_text: bool = False
    """Train on English, which loads the experts unevenly, in place of random ids."""


@dataclass(frozen=True)
class Chats(Options):
    """Time the preparation of a file of chats, beside TRL's SFTTrainer and the tokenizer alone.

    Spola renders, checks, labels, packs and writes its cache. SFTTrainer loads and tokenises, with no labels or
    packing. `speedup` is over its better set-up, and `extra` is the peak memory that the preparation adds. It needs the
    bench extra.
    """

    model: str = GRANITE
    """A Hub id or a folder. Only its tokenizer and chat template are read."""
    chats: int = 4_000
    """Conversations in the file, of about 2,400 characters each."""
    rounds: int = 3
    """Turns for each contender; the median counts. Ten times the chats are prepared once."""


@dataclass(frozen=True)
class Checkpoint(Options):
    """The stall of a save, beside torch's asynchronous save and one copy of the state; and the time to resume.

    `stall` is all the time that training spends in Spola's calls for one save, and `copies` is that over `copy`, in
    which each rank copies the state that it holds. `reserve` is paid once, after a run's first step, and `first stall`
    is its first save's. `complete` is the time until the checkpoint is durable. `resume` loads it and draws the next
    batch, at the start and at sample 10^12.
    """

    ranks: int = 2
    """Local ranks, with one thread each."""
    hidden: int | None = None
    """Time one model of this hidden size, with 32 experts a layer, in place of the two standard ones."""
    layers: int = 4
    """With --hidden."""
    folder: str | None = None
    """A folder on the disk to measure. By default the system's temporary one."""
    rounds: int = 3
    """Turns for each contender; the median counts."""


@dataclass(frozen=True)
class Collectives(Options):
    """Collectives on the spola backend, beside Gloo, Open MPI and a plain copy.

    The first columns are those of nccl-tests. `torch` is the part of Spola's and Gloo's time that `dist.*` spends
    before it reaches a backend. `vs` is a peer's time over Spola's. Open MPI takes part if the `bench` extra is
    installed.
    """

    ranks: int = 2
    """Local ranks, with one thread each."""
    collectives: tuple[Collective, ...] = get_args(Collective)
    sizes: tuple[int, ...] = ()
    """Bytes of the larger of a rank's input and output. By default 64 KiB to 64 MiB, and an all_reduce of 8 bytes."""
    rounds: int = 5
    """Turns for each contender; the median counts."""


@dataclass(frozen=True)
class Exchange(_OnAnyDevice, Options):
    """Dispatch + combine on one thread a rank, beside transformers on Gloo and one copy of the routed rows.

    `speedup` is transformers' time over Spola's, and `copies` is Spola's time over the copy's. `dispatch` and `int8
    dispatch` time that half alone. On GPUs the peer is the PyTorch operations that transformers uses, `graph` is the
    round trip replayed from a CUDA graph, and each `share` is a kernel's bandwidth over that of a copy.
    """

    tokens: int | None = None
    """Tokens on each rank: time this one shape in place of the four standard ones."""
    hidden: int = 1024
    """With --tokens."""
    experts: int = 32
    """With --tokens."""
    top_k: int = 8
    dtype: Literal["bfloat16", "float16", "float32", "float64"] = "bfloat16"
    transport: Literal["auto", "shared", "collective"] = "auto"
    rounds: int = 5
    """Turns for each contender; the median counts."""


@dataclass(frozen=True)
class Experts(Options):
    """Forward and backward of one layer's experts in one process, beside transformers' `grouped_mm` experts.

    The default shape is that of Qwen3-30B-A3B. Both sort the tokens, multiply, weigh and sum; the router is left out.
    """

    tokens: int | None = None
    """By default 32,768 on a GPU, and 512 on CPUs."""
    hidden: int = 2048
    experts: int = 128
    expert_hidden: int = 768
    top_k: int = 8
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes a GPU if there is one. The type is bfloat16, or float32 on a CPU without instructions for that."""
    rounds: int = 3
    """Turns for each contender; the median counts."""


@dataclass(frozen=True)
class Finetune(_OfTraining, Options):
    """Time a LoRA step on CPUs, beside transformers with PEFT in one process on the same cores.

    Adapters are on attention and on the experts. `speedup` is over PEFT's best. `peak` sums the ranks' peak resident
    memory, so pages that they share, such as the model's mapped file, count once for each. The default model needs 16
    GB.
    """

    model: str = GRANITE
    """A Hub id or a folder."""
    ranks: int = 2
    """Local ranks, with one thread each. PEFT gets as many threads."""
    lora: int = 8
    """The adapters' rank."""
    global_batch: int = 4
    """Samples in a step."""
    seq_len: int = 128
    """Tokens in a sample."""
    steps: int = 3
    """Timed steps in a turn, after two that are not; the median counts."""
    rounds: int = 1
    """Turns for Spola and for PEFT's best set-up."""
    peer_bfloat16: bool = False
    """Time PEFT in bfloat16 even on a CPU without bfloat16 instructions, where that is slow."""


@dataclass(frozen=True)
class Generate(_OnAnyDevice, Options):
    """Time prefill and decoding, on --ranks and on one, beside transformers' set-ups and the bandwidth of memory."""

    model: str = GRANITE
    """A Hub id or a folder. The default is a download of 2.7 GB."""
    prompt_tokens: int = 256
    """Tokens in the prefill."""
    new_tokens: int = 32
    """Timed decode steps."""
    dtype: Literal["float32", "bfloat16", "float16"] = "bfloat16"
    """The type of the weights."""
    rounds: int = 3
    """Turns for each contender."""
    quantize: Literal["int8", "int4"] | None = None
    """Hold Spola's weights so."""
    gguf: str | None = None
    """The same model as a GGUF file, on which llama.cpp is the peer in place of transformers. It needs the package
    llama-cpp-python."""


@dataclass(frozen=True)
class Prompts(Options):
    """Time the decoding of many prompts at once on CPUs, beside one alone and transformers' batched `generate`.

    The prompts are passages of English, which take different experts. `speedup` is over Spola with one.
    """

    model: str = GRANITE
    """A Hub id or a folder."""
    batch: int = 16
    """Prompts."""
    prompt_tokens: int = 32
    """Tokens in each."""
    new_tokens: int = 24
    """Timed decode steps."""
    rounds: int = 2
    """Turns for each contender."""


@dataclass(frozen=True)
class Trl(Options):
    """Time TRL's SFTTrainer with LoRA in one process on CPUs, with `experts_implementation="spola"` and without.

    Adapters are on attention and on the experts, and the text is English. Each runs with TRL's default of activation
    checkpointing and without, and `speedup` is over transformers' best with the same choice. It needs the trl extra,
    and the default model 16 GB.
    """

    model: str = GRANITE
    """A Hub id or a folder."""
    lora: int = 16
    """The adapters' rank."""
    global_batch: int = 4
    """Samples in a step."""
    seq_len: int = 256
    """Tokens in a sample."""
    steps: int = 2
    """Timed steps in a turn, after one that is not; the median counts."""
    rounds: int = 1
    """Turns for each contender."""


@dataclass(frozen=True)
class Quantised(Options):
    """A LoRA step on English over int8 and int4 weights, beside the model as it is saved: speed, memory and loss.

    `peak` sums the ranks' peak resident memory, with the pages of mapped files. `loss` is that of other English, before
    any training. A model that is saved quantised runs only as it is.
    """

    model: str = GRANITE
    """A Hub id or a folder."""
    ranks: int = 1
    """Local ranks, which share the cores."""
    lora: int = 16
    """The adapters' rank."""
    global_batch: int = 4
    """Samples in a step."""
    micro_batch: int | None = None
    """The most that a rank runs at once; by default its whole share."""
    seq_len: int = 256
    """Tokens in a sample."""
    recompute: bool = False
    """Keep only each block's input."""
    eval_samples: int = 16
    """Samples for the loss."""
    steps: int = 2
    """Timed steps in a turn, after one that is not; the median counts."""
    rounds: int = 2
    """Turns for each contender."""


@dataclass(frozen=True)
class Reshard(_OnAnyDevice, Options):
    """Time spola.reshard beside DTensor.redistribute, and its planner on a large mesh.

    Checks each result first. `vs` columns say how many times faster Spola is; `copy` is one memory copy of a rank's
    result.
    """

    backends: tuple[Literal["gloo", "spola"], ...] = ("gloo", "spola")
    """Backends for CPUs; GPUs use NCCL. DTensor is timed on each."""
    mib: tuple[float, ...] = (0.004, 1, 64)
    """Sizes of the whole tensor in MiB."""
    plan_ranks: int = 1024
    """Ranks of the mesh on which planning is timed."""
    turn: float = 0.05
    """Seconds that each contender runs at a time."""


@dataclass(frozen=True)
class Servers(Options):
    """The rows that a parameter server pulls and pushes a second, and its memory, beside torch in one process.

    A row counts once for a pull and a synchronous push together. Every id of a batch is distinct and drawn from the
    whole table. `new` is the rate while the table fills. `tcp` treats the two processes as two hosts, over loopback.
    """

    rows: int = 2_000_000
    """In the table."""
    dim: int = 16
    """The width of a row."""
    batch: int = 8192
    """Ids a step."""
    rounds: int = 5
    """Turns for each contender; the median counts."""


@dataclass(frozen=True)
class Hosts(Options):
    """The exchange and a training step on two hosts of one rank, beside transformers on Gloo over the same link.

    The hosts are network namespaces, joined by a link that `tc` holds to a rate; making them needs root, or `unshare
    -rn`. `link` counts what the busier direction carried, with headers. `needed` is the time that the bytes which must
    cross take at the rate. `rounds` counts the waits for a message from the other host.
    """

    link: float = 1.0
    """Gbit/s in each direction."""
    tokens: tuple[int, ...] = (1, 128, 2048)
    """Tokens on each rank in the exchange, of 1,024 values in bfloat16, for 8 of 32 experts."""
    global_batch: int = 16
    """Samples in a training step, with the model and the samples of `spola bench train`."""
    steps: int = 1
    """Timed steps in a turn, after one that is not."""
    rounds: int = 3
    """Turns for each contender; the median counts."""


@dataclass(frozen=True)
class Slots(Options):
    """How fast one thread of QueueDataset turns MultiSlot text into batches, beside plain Python and a bare read.

    A line has a label, 13 floats and 26 slots of one or two ids. `piped` sends the file through a pipe_command. The
    peaks are the memory that a pass adds, on the file and on one ten times as long.
    """

    megabytes: float = 40
    """The size of the file. Eleven times as much is written to the temporary folder."""
    batch: int = 512
    """Samples a batch."""
    rounds: int = 3
    """Turns for each contender; the median counts."""


@dataclass(frozen=True)
class Train(_OnAnyDevice, _OfTraining, Options):
    """Time a training step of a Qwen3-MoE beside transformers' own set-ups and the bare matrix products.

    It also measures what expert parallelism, sharding (FSDP) and recompute (gradient checkpointing) do to a rank's
    memory. Each rank has one thread, and the one-process contender gets as many threads as there are ranks.
    """

    rounds: int = 3
    """Turns for Spola and for the peer's best set-up."""
    steps: int = 4
    """Timed steps in a turn."""
