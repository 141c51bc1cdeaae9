"""The memory that a model takes besides its blocks."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from colibri_jax.kernels.backend import Backend
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.models.stacks.stack import StackConfig
from colibri_jax.models.state import KV_DTYPES, SNAPSHOTS, Paged, State
from colibri_jax.models.windows import longest_window, pages_for, pool_pages
from colibri_jax.notation.sizes import KIB, MIB, round_up
from colibri_jax.settings.schema import Serving, Settings
from colibri_jax.store.outline import Outline
from colibri_jax.store.readers.registry import READERS
from colibri_jax.text.template import render_bytes
from colibri_jax.tiers.native.cuda.staging import Staging, staging_for

DEFAULT_CONTEXT = 4096
SERVED_BATCH = 4  # The most that a server takes unasked.
MAX_ANSWERS = 64  # Of one request.
MAX_TOKENIZED = 32_768  # By a server, for a client. Or twice the context, if that is more.
MAX_TEXTS, MAX_TEXT_TOKENS = 4096, 1 << 20  # Of one request to an encoder. OpenAI allows 2,048 and 300,000.

# A step is padded to one of these token counts, so that few shapes are compiled.
BUCKETS = (1, 16, 64, 256, 512, 1024, 2048, 4096)
MOST_DRAFT_TOKENS = BUCKETS[1] - 1  # That speculation adds to a pass.
SMALL_CHUNK = 64  # The chunk of the smallest budget, and plain JAX's at every budget.
SAMPLER_ROWS = 15  # The sampler's working copies, counted in rows of float32 logits.
HEAD_TOKENS = 64  # The output matrix takes at most this many tokens at a time.

# Measured peaks over a run that compiles every bucket, with a margin: XLA's compiler, the executables and the heap.
COMPILER_BYTES = 76 * MIB
LONG_BUCKET_BYTES = 4 * MIB  # For the executables of each bucket beyond `SMALL_CHUNK`.
GPU_RUNTIME_BYTES = 768 * MIB  # Of the host, for the libraries that a GPU loads as it runs. Not measured.
TOKENIZER_BYTES_PER_JSON_BYTE = 6
UNIGRAM_PIECE_BYTES = 1050  # Besides that. XLM-RoBERTa's 250,002 pieces take 285 MiB in all.
TOKENIZING_BYTES = 512  # For each token of a prompt.
BOOKKEEPING_BYTES = 2048  # For each block.
DRAFT_COMPILER_BYTES = 24 * MIB
PAGING_COMPILER_BYTES = 12 * MIB
BODY_COPIES = 11  # Of the largest request: those being received, and the forms that one takes while it is read.
QUEUED_TOKEN_BYTES = 48  # For each token of a prompt that waits: an integer object, and its place in two lists.
# What an answer holds for each token, and what a response adds for each log-probability.
TOKEN_BYTES, LOGPROB_BYTES = 256, 256
STORED_RESPONSES_BYTES = 16 * MIB  # For `previous_response_id`.
GRAMMAR_BYTES = 544  # For each token of the vocabulary: in both workers, and pickled for starting them.
WORKER_BYTES = 13 * MIB  # What a worker process holds of its own when it has started.
GRAMMAR_CHECK_BYTES, GRAMMAR_MASKS_BYTES = 48 * MIB, 64 * MIB  # The most that each of the two may add to that.
PARSED_COPIES = 7  # Those of `BODY_COPIES` that are forms of one request.
TEXT_BYTES = 1024  # What an encoder's job holds for each text, besides its tokens and its outputs.
TEXT_TOKEN_BYTES = 4  # For each of its tokens, and as much again for each mark that a token has.
SMALL_JOB_BYTES = 128 * KIB  # Only the queue's length limits such jobs, so bulk work never keeps a query out.
LARGE_JOBS_AT_ONCE = 2  # Of the largest that there can be.
IMPORT_LEFTOVER_BYTES = 64 * MIB  # The libraries that an import loads, and that stay.
MADE_PICTURES_BYTES = 128 * MIB  # For those that a server is sending, or is about to make.
BUFFERED_READS = 2  # In flight, for a reader that takes buffers of its own.


def bucket(tokens: int) -> int:
    """Only an encoder's step, which holds whole texts, can be longer than the last."""
    return next((size for size in BUCKETS if size >= tokens), round_up(tokens, BUCKETS[-1]))


def head_rows(outline: Outline) -> int:
    return outline.blocks[outline.stages.output[0]].parts[0].packing.rows if outline.stages.output else 0


def kv_dtype(outline: Outline, settings: Settings) -> str:
    return settings.kv_dtype or ("f32" if outline.encodings == {"f32"} else "f16")


def longest_chunk(backend: Backend, settings: Settings, chunk_tokens: int) -> int:
    """What a plan's chunk may become when a loaded model is planned again. The pool of windows is made for that."""
    return chunk_tokens if settings.chunk_tokens or not backend.is_batch_invariant else BUCKETS[-1]


class StateSizes(NamedTuple):
    """Over all layers."""

    page_bytes: int
    window_bytes: int  # The part of a page that is in arrays with a window.
    state_bytes: int  # One copy of the recurrent state.


def state_sizes(outline: Outline, dtype: str) -> StateSizes:
    counts = Counter(outline.states).items()
    return StateSizes(
        page_bytes=sum(count * state.page_bytes(KV_DTYPES[dtype]) for state, count in counts),
        window_bytes=sum(count * state.windowed_page_bytes(KV_DTYPES[dtype]) for state, count in counts),
        state_bytes=sum(count * state.recurrent_bytes for state, count in counts),
    )


def kv_bytes(outline: Outline, context: int, dtype: str, sequences: int = 1, chunk_tokens: int = SMALL_CHUNK) -> int:
    """The most for sequences of `context` tokens, which are computed in steps of `chunk_tokens`."""
    window_pages = pool_pages(longest_window(outline.states), context, sequences, chunk_tokens)
    sizes = state_sizes(outline, dtype)
    each = pages_for(context) * (sizes.page_bytes - sizes.window_bytes) + (1 + SNAPSHOTS) * sizes.state_bytes
    return sequences * each + window_pages * sizes.window_bytes


def attended_bytes(outline: Outline, depth: int, dtype: str) -> int:
    """The bytes of state that count for the time of the token after `depth` others."""

    def read_bytes(state: State, paged: Paged) -> int:
        limit = state.window if paged.is_windowed else paged.chosen_tokens
        return pages_for(min(depth, limit or depth)) * paged.page_bytes(KV_DTYPES[dtype])

    total = sum((1 + SNAPSHOTS) * state.recurrent_bytes for state in outline.states)
    for spec, state in zip(outline.layers, outline.states, strict=True):
        total += sum(read_bytes(state, paged) for paged in state.paged)
        if spec.lender is not None:  # It reads the lender's keys and values again, and not those of an indexer.
            lent = outline.states[spec.lender]
            chosen = [paged for paged in lent.paged if paged.chosen_tokens]
            total += sum(read_bytes(lent, paged) for paged in chosen or lent.paged)
    return total


def runtime_bytes(outline: Outline, backend: Backend, settings: Settings, context: int) -> int:
    """What loading and running add for good: compiler, tokenizer, and the kernels' and the readers' own buffers."""
    total = COMPILER_BYTES + BOOKKEEPING_BYTES * len(outline.stored_blocks)
    total += TOKENIZER_BYTES_PER_JSON_BYTE * outline.tokenizer_bytes + TOKENIZING_BYTES * context
    total += UNIGRAM_PIECE_BYTES * outline.unigram_pieces
    total += template_worker_bytes(outline)
    if settings.sessions:
        total += paging_bytes(outline, settings)
    total += BUFFERED_READS * READERS[settings.reader].scratch_blocks * int(outline.sizes.max())
    return total + backend.runtime_bytes(outline.workload, outline.encodings, context)


def template_worker_bytes(outline: Outline) -> int:
    """Outside a server it renders between passes, in what the compiler and tokenizing leave."""
    return WORKER_BYTES if outline.tokenizer_bytes else 0


def long_bucket_bytes(chunk_tokens: int) -> int:
    listed = sum(SMALL_CHUNK < size <= bucket(chunk_tokens) for size in BUCKETS)
    return LONG_BUCKET_BYTES * (listed + max(bucket(chunk_tokens) // BUCKETS[-1] - 1, 0))


def paging_bytes(outline: Outline, settings: Settings) -> int:
    """To move a page or a recurrent state: one in a buffer, the same in the page cache, and the code that copies it."""
    sizes = state_sizes(outline, kv_dtype(outline, settings))
    return PAGING_COMPILER_BYTES + 2 * max(sizes.page_bytes, sizes.state_bytes)


def server_bytes(outline: Outline, settings: Settings, serving: Serving, companions: Sequence[Outline] = ()) -> int:
    """What a server adds to its imports: requests on their way in, in the queue and on their way out, and workers."""
    context = usual_context(outline, settings)
    total = BODY_COPIES * serving.max_body + unreserved_bytes(context)
    if outline.config.is_encoder:
        total += TOKENIZING_BYTES * most_tokenized(context)
    else:
        total += _generating_bytes(outline, settings, serving)
    if encoders := [each for each in (outline, *companions) if each.config.is_encoder]:
        # One more job is being tokenized, from a body that is parsed beside any other.
        total += (LARGE_JOBS_AT_ONCE + 1) * largest_job_bytes(encoders, serving) + PARSED_COPIES * serving.max_body
        total += len(encoders) * (1 + serving.max_queue) * SMALL_JOB_BYTES
    return total


def largest_job_bytes(encoders: Sequence[Outline], serving: Serving) -> int:
    """The most that one request holds until its response has been sent. That may repeat a reranker's documents."""

    def most_bytes(config: EncoderConfig) -> int:
        marks, documents_bytes = (0, 0) if config.embedder else (config.mark_count, serving.max_body)
        tokens_bytes = MAX_TEXT_TOKENS * TEXT_TOKEN_BYTES * (1 + marks)
        return MAX_TEXTS * text_bytes(config) + tokens_bytes + documents_bytes

    return max((most_bytes(each.config) for each in encoders if isinstance(each.config, EncoderConfig)), default=0)


def held_pictures_bytes(serving: Serving) -> int:
    """For the files of pictures in requests that wait or run."""
    return 4 * serving.max_body


def text_bytes(config: EncoderConfig) -> int:
    """With its vector, if it gets one."""
    return TEXT_BYTES + (4 * config.embedder.vector_width(config.width) if config.embedder else 0)


def _generating_bytes(outline: Outline, settings: Settings, serving: Serving) -> int:
    context, batch_size = usual_context(outline, settings), max(settings.batch_size, SERVED_BATCH)
    paging = 0 if settings.sessions else paging_bytes(outline, settings)
    queue = QUEUED_TOKEN_BYTES * context * max(batch_size + serving.max_queue, MAX_ANSWERS)
    responses = response_bytes(context) + plain_responses_bytes(context, batch_size) + STORED_RESPONSES_BYTES
    rendering = render_bytes(most_tokenized(context))
    return paging + queue + responses + rendering + grammar_bytes(outline)


def grammar_bytes(outline: Outline) -> int:
    """The two workers that enforce schemas."""
    return 2 * WORKER_BYTES + GRAMMAR_CHECK_BYTES + GRAMMAR_MASKS_BYTES + GRAMMAR_BYTES * outline.config.vocabulary


def usual_context(outline: Outline, settings: Settings) -> int:
    config = outline.config
    return min(settings.context or min(DEFAULT_CONTEXT, config.usual_context), config.max_context)


def most_tokenized(context: int) -> int:
    return max(2 * context, MAX_TOKENIZED)


def response_bytes(context: int) -> int:
    """The most for one response, and for all that have several choices or log-probabilities together."""
    return max(32 * MIB, KIB * context)


def plain_responses_bytes(context: int, batch_size: int) -> int:
    """For the others together: a batch of answers that fill the context, and two that are being sent."""
    return (batch_size + 2) * TOKEN_BYTES * context


def unreserved_bytes(context: int) -> int:
    """For the responses whose size is known only once they are made, such as those of /detokenize, together."""
    return response_bytes(context) // 4


def draft_bytes(draft: Outline, backend: Backend, settings: Settings, context: int) -> int:
    """All that a draft model adds."""
    context = min(context, draft.config.max_context)
    total = draft.block_bytes + draft.trunk_bytes + BOOKKEEPING_BYTES * len(draft.blocks) + DRAFT_COMPILER_BYTES
    total += kv_bytes(draft, context, kv_dtype(draft, settings))
    return total + scratch_bytes(draft, backend, settings, context, SMALL_CHUNK)


def scratch_bytes(outline: Outline, backend: Backend, settings: Settings, context: int, tokens: int) -> int:
    """Of the host: the activations of a step of `tokens` tokens, a pass's logits with drafts, the sampler's copies."""
    config, padded = outline.config, bucket(tokens)
    activations = _activation_floats(outline, padded)
    floats = 0 if config.is_encoder else (SAMPLER_ROWS + MOST_DRAFT_TOKENS + settings.batch_size) * config.vocabulary
    if outline.shard.total > 1 or (settings.host_compute and not backend.runs_on_card):
        floats += 5 * activations  # Outputs from elsewhere: in messages, and summed.
    if backend.runs_on_card:  # The host sees only the last hidden states, and the logits of one block.
        return 4 * (floats + 2 * padded * outline.workload.width + 2 * min(padded, HEAD_TOKENS) * head_rows(outline))
    kernels_bytes = backend.step_bytes(outline.workload, outline.call_weights, padded, context, settings.batch_size)
    # Twice: the heap may still hold one call's freed buffers while the next call takes new ones.
    return 4 * (floats + activations) + kernels_bytes + 2 * call_bytes(outline, tokens)


def gpu_scratch_bytes(outline: Outline, backend: Backend, settings: Settings, context: int, tokens: int) -> int:
    if not backend.runs_on_card:
        return scratch_bytes(outline, backend, settings, context, tokens)
    padded = bucket(tokens)
    activations = _activation_floats(outline, padded) * (3 if outline.shard.total > 1 else 1)
    logits = (MOST_DRAFT_TOKENS + 1) * outline.config.vocabulary
    kernels_bytes = backend.step_bytes(outline.workload, outline.call_weights, padded, context, settings.batch_size)
    # XLA gives the experts' hidden values the buffers that attention is done with.
    hidden_bytes = 3 * 4 * padded * outline.workload.picked_hidden
    return 4 * (activations + logits) + kernels_bytes + max(call_bytes(outline, tokens), hidden_bytes)


def staging(outline: Outline) -> Staging:
    return staging_for(outline.config.expert_width, outline.config.top_k, BUCKETS[-1])


def _activation_floats(outline: Outline, tokens: int) -> int:
    """The hidden states, the experts' outputs, and what a stack holds."""
    workload, config = outline.workload, outline.config
    return tokens * (workload.width + config.top_k * config.expert_width) + workload.held_floats


def decoding_scratch_bytes(outline: Outline, backend: Backend, settings: Settings, context: int) -> int:
    if isinstance(outline.config, StackConfig):
        return 0
    drafts = MOST_DRAFT_TOKENS if settings.speculation and backend.is_batch_invariant else 0
    tokens = min(max(1 + drafts, settings.batch_size), settings.chunk_tokens or SMALL_CHUNK)
    return scratch_bytes(outline, backend, settings, context, tokens)


def call_bytes(outline: Outline, tokens: int) -> int:
    """The most that one layer, or one block of the output matrix, allocates for a step of `tokens` tokens."""
    padded = bucket(tokens)
    layer_floats = padded * outline.workload.layer_floats + outline.workload.fixed_floats
    return 4 * max(layer_floats, min(padded, HEAD_TOKENS) * head_rows(outline))
