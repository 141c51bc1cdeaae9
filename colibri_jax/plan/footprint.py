"""The memory that a model takes besides its blocks."""

from collections import Counter

from colibri_jax.kernels.cpu.ops import GROUP_TOKENS, HEAD_GROUP_TOKENS, UNPACKED_BYTES
from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.models.state import KV_DTYPES
from colibri_jax.notation.sizes import KIB, MIB, round_up
from colibri_jax.settings.schema import Settings
from colibri_jax.store.importing.precision import ORIGINALS
from colibri_jax.store.outline import Outline
from colibri_jax.store.readers.registry import READERS

# A step is padded to one of these token counts, so that few shapes are compiled.
BUCKETS = (1, 16, 64, 256, 512, 1024, 2048, 4096)
MOST_GUESSES = BUCKETS[1] - 1  # That speculation adds to a pass.
SMALL_CHUNK = 64  # The chunk of the smallest budget, and plain JAX's at every budget.
HEAD_TOKENS = 64  # The output matrix takes at most this many tokens at a time.

# Measured peaks over a run that compiles every bucket, with a margin: XLA's compiler, the executables and the heap.
COMPILER_BYTES = 76 * MIB
JAX_KERNELS_COMPILER_BYTES = 192 * MIB
GPU_RUNTIME_BYTES = 768 * MIB  # Of the host, for the libraries that a GPU loads as it runs. Not measured.
TOKENIZER_BYTES_PER_JSON_BYTE = 6
TOKENIZING_BYTES = 512  # For each token of a prompt.
BOOKKEEPING_BYTES = 2048  # For each block.
DRAFT_COMPILER_BYTES = 24 * MIB
PAGING_COMPILER_BYTES = 12 * MIB
BODY_COPIES = 10  # Of the largest request: those being received, and the forms that one takes while it is read.
GRAMMAR_BYTES = 384  # For each token.
BUFFERED_READS = 2  # In flight, for a reader that takes buffers of its own.


def bucket(tokens: int) -> int:
    return next(size for size in BUCKETS if size >= tokens)


def head_rows(outline: Outline) -> int:
    return outline.blocks[outline.stages.output[0]].parts[0].packing.rows


def kv_dtype(outline: Outline, settings: Settings) -> str:
    return settings.kv_dtype or ("f32" if outline.encodings == {"f32"} else "f16")


def kv_bytes(outline: Outline, context: int, dtype: str) -> int:
    """For one sequence of `context` tokens."""
    pages = round_up(context, PAGE_TOKENS) // PAGE_TOKENS
    return sum(
        n * (pages * s.page_bytes(KV_DTYPES[dtype]) + s.sequence_bytes) for s, n in Counter(outline.states).items()
    )


def runtime_bytes(outline: Outline, settings: Settings, context: int, threads: int) -> int:
    """What loading and running add for good: compiler, tokenizer, and the kernels' and the readers' own buffers."""
    config = outline.config
    total = (
        COMPILER_BYTES
        + TOKENIZER_BYTES_PER_JSON_BYTE * outline.tokenizer_bytes
        + BOOKKEEPING_BYTES * len(outline.blocks)
    )
    total += TOKENIZING_BYTES * context
    if settings.sessions:
        total += paging_bytes(outline, settings)
    total += BUFFERED_READS * READERS[settings.reader].scratch_blocks * int(outline.sizes.max())
    if settings.kernels == "jax":
        return total + JAX_KERNELS_COMPILER_BYTES
    # Activations are packed as floats for float weights, and as bytes with their scales for the others.
    value_bytes = sum({4 if encoding in ORIGINALS else 1.5 for encoding in outline.encodings})
    values = 2 * config.width * bool(config.experts) + config.widest
    packed = int(GROUP_TOKENS * max(value_bytes * values, 4 * config.width))
    if config.latent:
        packed = max(packed, 4 * HEAD_GROUP_TOKENS * config.heads * config.latent.rank)
    return total + packed + threads * (MIB // 4 + 48 * context + UNPACKED_BYTES * max(values, config.width))


def paging_bytes(outline: Outline, settings: Settings) -> int:
    """To move KV pages: one in a buffer, the same in the page cache, and the code that copies it."""
    return PAGING_COMPILER_BYTES + 2 * kv_bytes(outline, PAGE_TOKENS, kv_dtype(outline, settings))


def server_bytes(outline: Outline, settings: Settings, max_body_bytes: int) -> int:
    """What a server adds to its imports: requests on their way in and out, and the tokens' tree for grammars."""
    paging = 0 if settings.sessions else paging_bytes(outline, settings)
    passing = BODY_COPIES * max_body_bytes + response_bytes(settings.context or 0)
    return paging + passing + GRAMMAR_BYTES * outline.config.vocabulary


def response_bytes(context: int) -> int:
    return max(32 * MIB, KIB * context)


def draft_bytes(draft: Outline, settings: Settings, context: int) -> int:
    """All that a draft model adds."""
    context = min(context, draft.config.max_context)
    working = kv_bytes(draft, context, kv_dtype(draft, settings)) + scratch_bytes(draft, settings, context, SMALL_CHUNK)
    return (
        draft.block_bytes + draft.trunk_bytes + working + BOOKKEEPING_BYTES * len(draft.blocks) + DRAFT_COMPILER_BYTES
    )


def scratch_bytes(outline: Outline, settings: Settings, context: int, tokens: int) -> int:
    """The activations of a step of `tokens` tokens, the logits of a pass with guesses, and the sampler's copies."""
    config, padded = outline.config, bucket(tokens)
    floats = padded * (1 + config.top_k) * config.width + (15 + MOST_GUESSES + settings.batch_size) * config.vocabulary
    if outline.share.among > 1 or settings.host_compute:  # Outputs from elsewhere: in messages, and summed.
        floats += 5 * padded * (1 + config.top_k) * config.width
    if settings.kernels == "jax":
        # Plain JAX may dequantize all of a layer's matrices at once, and widens a sequence's whole KV cache.
        leases = ([outline.blocks[index] for index in stage] for stage in outline.stages.dense)
        weights = max(sum(b.weights for b in lease) for lease in (*leases, *([b] for b, _ in outline.kinds)))
        experts = (block.weights for block, _ in outline.kinds if block.role == "expert")
        weights = max(weights, config.top_k * max(experts, default=0))  # One token's are computed together.
        span = round_up(context, PAGE_TOKENS)
        floats += 2 * weights + 3 * padded * (config.heads * span + config.widest)
        floats += (4 + 2 * settings.batch_size) * span * config.kv_heads * config.head_width
    # Twice: the heap may still hold one call's freed buffers while the next call takes new ones.
    return 4 * floats + 2 * call_bytes(outline, tokens)


def decoding_scratch_bytes(outline: Outline, settings: Settings, context: int) -> int:
    guesses = MOST_GUESSES * (settings.speculation and settings.kernels != "jax")
    return scratch_bytes(
        outline, settings, context, min(max(1 + guesses, settings.batch_size), settings.chunk_tokens or SMALL_CHUNK)
    )


def call_bytes(outline: Outline, tokens: int) -> int:
    """The most that one layer, or one block of the output matrix, allocates for a step of `tokens` tokens."""
    config, padded = outline.config, bucket(tokens)
    attention = (2 * config.heads + 3 * config.kv_heads + 2) * config.head_width
    attention += 3 * config.heads * config.head_width * (config.has_attention_gate or bool(config.qk_norm))
    if config.latent:
        attention += 3 * config.heads * (config.latent.rank + config.rope.width)
    if config.indexer:
        attention += 2 * config.indexer.heads * config.indexer.width + config.indexer.top_k
    attention = max(attention, 5 * config.delta.channels if config.delta else 0)
    network = 3 * (
        max(config.dense_width * bool(config.dense_layers), config.shared_width)
        if config.experts
        else config.hidden_width
    )
    routing = 2 * config.experts + 16 * config.top_k
    layer = 3 * config.width + max(attention, network) + routing
    return 4 * max(padded * layer, min(padded, HEAD_TOKENS) * head_rows(outline))
