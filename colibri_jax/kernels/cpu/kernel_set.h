// The single-threaded inner loops that each instruction set provides, and the plain data they work on.
//
// One order of arithmetic holds throughout. A vector lane is always one output, never a share of one, and
// each output adds its terms from first to last. So a result cannot depend on how many tokens are in a tile,
// which thread ran it, or what else was in the batch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formula.h"
#include "within.h"

namespace colibri {

constexpr int kPanelRows = 16;   // As formats/packing.py.
constexpr int kPageTokens = 64;  // As kernels/operands.py.
constexpr int kScaleBytes = 4;   // The same.
constexpr int kRun = 32;         // Columns that share one activation scale.
constexpr int kAttentionRows = 6;
constexpr int kUnpackedBytes = 24;   // As in ops.py.
constexpr int kFormulaValues = 128;  // The most that `evaluate` takes.

// A token's activations over one run of columns, as an integer product takes them.
struct QuantizedRun {
  int8_t values[kRun];
  float scale;
  float sum;  // Of the values times the scale, for encodings that subtract an offset from each weight.
  float half_sums[2];
};

struct FloatRun {
  float values[kRun];
};

// Rows of floats, `stride` apart: those that `picks` names, or the first ones if it is null.
template <typename Float>
struct RowsOf {
  Float* base;
  int64_t stride;
  const int32_t* picks;
};

struct Field {
  int count;
  int unit_bytes;
};

// What the codes of an encoding stand for. As packings.py packs it.
struct alignas(64) Codebook {
  uint8_t before[48];  // So that the points start on a cache line.
  int8_t levels[16];
  uint16_t points[2048 + 1];  // A gather reads past the last one.
};

struct Panel {
  const uint8_t* bytes;
  const Codebook* codebook;
};

// At most `strip_rows` rows of a matrix of floats, times many tokens.
struct StripProduct {
  const uint8_t* weights;
  bool in_panels;
  int rows, tokens;
  int64_t columns;
  const float* x;     // [tokens][columns]
  const float* bias;  // [rows], or null.
  float* out;
  int64_t out_stride;
};

struct Codec {
  int ggml_type;
  int group_weights;
  Field fields[2];     // As in formats/encoding.py.
  int codebook_bytes;  // From its levels on. Zero if it has none.
  int run_bytes;
  // Turn a token's activations into the runs that `multiply` takes, `stride` runs apart.
  void (*pack)(const float* values, int64_t count, void* first_run, int stride);
  // The first `rows` outputs of one panel for one tile of tokens, whose runs are laid out [run][token].
  void (*multiply)(Panel panel, int64_t columns, int rows, const void* runs, int tokens, bool prefetch,
                   const RowsOf<float>& out);
  void (*decode_row)(Panel panel, int64_t columns, int row, float* out);
  // Null, or for many tokens: decode a panel into at most kUnpackedBytes for each column, and multiply that.
  void (*unpack)(Panel panel, int64_t columns, uint8_t* out);
  decltype(multiply) multiply_unpacked;
  int direct_tokens;  // With `unpack`, the most tokens of a product that may go to `multiply`.
  void (*multiply_strip)(const StripProduct& strip);  // Null unless each weight is a float by itself.
  // Null, or for several tiles of tokens: multiply up to `panels_at_once` neighbouring panels, which have `rows` rows.
  void (*multiply_panels)(const uint8_t* panels, int64_t columns, int rows, const void* runs, int tokens,
                          const RowsOf<float>& out);
  int panels_at_once;
};

// The first position that a token attends to.
constexpr int window_start(int position, int window, bool is_chunked) {
  if (!window || position < window) return 0;
  return is_chunked ? position / window * window : position + 1 - window;
}

// Queries of one sequence that share one key-value head.
struct AttentionTile {
  int rows;
  const float* queries[kAttentionRows];
  float* outputs[kAttentionRows];
  int first[kAttentionRows];  // Each row attends to the positions from `first` up to, not including, `end`.
  int end[kAttentionRows];
  const float* sinks[kAttentionRows];       // Null for none.
  const float* age_biases[kAttentionRows];  // Each has `biased_ages` of them, the newest position's first.
  int biased_ages;
  const int32_t* pages;
  const void* keys;                  // This head's [head_width][kPageTokens] in page 0.
  const void* values;                // This head's [kPageTokens][value_width] in page 0.
  int64_t key_stride, value_stride;  // From page to page.
  int head_width, value_width;
  float scale;
  float* scores;  // Scratch: `rows` times the positions in the pages that the tile spans.
};

// Some heads of one token, against `count` cached keys. The values are the first `value_width` columns of theirs.
struct LatentTile {
  int rows;
  const float* queries;  // [rows][width]
  float* outputs;        // [rows][value_width]
  const float* sinks;    // One for each row, or null.
  const void *const *keys, *const *values;
  int count, width, value_width;
  float scale;
  float* scores;  // [rows][padded]
  int padded;
};

// One head's queries, of at most `kWithinTile` neighbouring rows of one text.
struct WithinTile {
  const Within* step;
  int64_t head, first_row;
  int rows;
  float* scratch;  // [3 * head_width + 2 * bucket_count][kWithinTile]
};

struct NormRow {
  const float *x, *residual, *weights, *biases;  // The residual and the biases may be null.
  float* out;
  int width;
  float epsilon;
};

struct DeltaHead {
  float* state;  // [key_width][value_width]
  const float *query, *key, *value;
  float* output;
  int key_width, value_width;
  float decay, strength;
};

struct RecurrentHead {
  float* state;  // [key_width][value_width]
  const float *query, *key, *value;
  const float* decays;    // One for each row of the state.
  const float* strength;  // Null if the value is written as it is, and not as a correction.
  float* output;
  int key_width, value_width;
};

// A formula's operand along a stretch of results.
struct Strided {
  const float* values;
  int64_t stride;
};

struct CacheKernels {
  // Write one head's key and value at `position` of a page.
  void (*store)(const float* key, const float* value, int head_width, int value_width, int position, void* keys,
                void* values);
  void (*attend)(const AttentionTile& tile);
  void (*store_latent)(const float* vector, int width, void* to);
  void (*attend_latent)(const LatentTile& tile);
};

struct KernelSet {
  int tile_tokens;  // The most tokens that `multiply` takes.
  int strip_rows;   // Whole panels.
  const Codec* codecs;
  int codec_count;
  void (*swiglu)(const float* gate, const float* up, int64_t count, float* out);
  void (*evaluate)(const Formula& formula, const Strided* operands, int count, float* out);
  void (*delta)(const DeltaHead& head);
  void (*recur)(const RecurrentHead& head);
  void (*layer_norm)(const NormRow& row);
  void (*attend_within)(const WithinTile& tile);
  CacheKernels float32_cache;
  CacheKernels float16_cache;
  CacheKernels int8_cache;

  const CacheKernels& for_cache(int64_t value_bytes) const {
    return value_bytes == 1 ? int8_cache : value_bytes == 2 ? float16_cache : float32_cache;
  }
};

extern const KernelSet kPortable, kAvx2, kAvx512Bw, kAvx512, kNeon;

// Puts the loops of isa_avx512bf16.cc into a copy of the AVX-512 set, and into its codec for bfloat16.
void use_bfloat16_pairs(KernelSet& kernels, Codec& codec);

// By its place in ALL_SETS of library.py. Null if this CPU or its operating system cannot run it.
const KernelSet* runnable_set(int isa);

}  // namespace colibri
