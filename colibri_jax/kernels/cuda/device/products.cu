// The products with one encoding's matrices, in one layout.
#include "decoders.h"
#include "product.h"
#include "tiles.h"

namespace colibri {
namespace {

// Few items. A block has one panel. All its threads work out terms, and then one for each row adds them in order.

constexpr int kSlices = 8, kPanelThreads = kSlices * kPanelRows;  // As in ../products.py.

// The rows past the matrix's end repeat its last.
template <typename E>
COLIBRI_INLINE Row<E> row_of(const Product& product, int expert, int index) {
  return {product.matrix(expert), smaller<int>(index, product.rows - 1), static_cast<int>(product.columns)};
}

template <typename E>
COLIBRI_INLINE float sum_of_runs(const Row<E>& weights, const Run* inputs, int runs) {
  constexpr int kSliceRuns = 4, kRoundRuns = kSlices * kSliceRuns, kWords = kRun / 4 / E::kScales;
  __shared__ FourFloats terms[kRoundRuns * E::kScales][kPanelRows];
  const int row = threadIdx.x % kPanelRows, slice = threadIdx.x / kPanelRows;
  float sum = 0;
  for (int first = 0; first < runs; first += kRoundRuns) {
    COLIBRI_UNROLL for (int i = 0; i < kSliceRuns; ++i) {
      const int own = slice * kSliceRuns + i;
      // If a slice lies within one group, its loads need not wait for each other's tests.
      if (first + (E::kWeights >= kSliceRuns * kRun ? own - i : own) >= runs) break;
      const Run input = load<Run>(inputs + first + own);
      Decoded decoded;
      weights.decode(first + own, decoded);
      COLIBRI_UNROLL for (int part = 0; part < E::kScales; ++part) {
        int32_t dot = 0;
        COLIBRI_UNROLL for (int word = part * kWords; word < (part + 1) * kWords; ++word) {
          dot = dot_bytes<!E::kOffset>(decoded.words[word], input.words[word], dot);
        }
        const Scaling scaling = decoded.scalings[part];
        const float input_sum = E::kScales == 1 ? input.sum : input.half_sums[part];
        terms[own * E::kScales + part][row] = {
            {-scaling.offset, input_sum, to_float(dot), scaling.scale * input.scale}};
      }
    }
    __syncthreads();
    const int count = slice ? 0 : smaller(kRoundRuns, runs - first) * E::kScales;
    for (int index = 0; index < count; ++index) {
      const FourFloats term = terms[index][row];
      if (E::kOffset) sum = multiply_add(term.at[0], term.at[1], sum);
      sum = multiply_add(term.at[2], term.at[3], sum);
    }
    __syncthreads();
  }
  return sum;
}

// The next round's weights are on their way while this round's are added up.
template <typename E>
COLIBRI_INLINE float sum_of_floats(const Row<E>& weights, const float* inputs, int columns) {
  constexpr int kSliceColumns = 32, kRoundColumns = kSlices * kSliceColumns;
  __shared__ float staged[kRoundColumns][kPanelRows], staged_inputs[kRoundColumns];
  const int row = threadIdx.x % kPanelRows, slice = threadIdx.x / kPanelRows;
  float next[kSliceColumns], sum = 0;
  const auto fetch = [&](int first) {
    COLIBRI_UNROLL for (int i = 0; i < kSliceColumns; ++i) {
      next[i] = weights.weight(smaller(first + i * kSlices + slice, columns - 1));
    }
  };
  fetch(0);
  for (int first = 0; first < columns; first += kRoundColumns) {
    const int count = smaller(kRoundColumns, columns - first);
    COLIBRI_UNROLL for (int i = 0; i < kSliceColumns; ++i) staged[i * kSlices + slice][row] = next[i];
    for (int i = threadIdx.x; i < count; i += kPanelThreads) staged_inputs[i] = inputs[first + i];
    __syncthreads();
    if (first + count < columns) fetch(first + count);
    for (int i = 0; i < (slice ? 0 : count); ++i) sum = multiply_add(staged[i][row], staged_inputs[i], sum);
    __syncthreads();
  }
  return sum;
}

template <typename E>
COLIBRI_INLINE void multiply_panel(const Product& product) {
  const int row = blockIdx.y * kPanelRows + threadIdx.x % kPanelRows;
  for (int item = blockIdx.x; item < product.items; item += gridDim.x) {
    const int expert = product.expert(item);
    float sum = 0;
    if (expert >= 0) {
      const Row<E> weights = row_of<E>(product, expert, row);
      if constexpr (E::kIsFloat) {
        sum = sum_of_floats(weights, product.input<float>(item, blockIdx.y * kPanelRows), product.columns);
      } else {
        sum = sum_of_runs(weights, product.input<Run>(item, blockIdx.y * kPanelRows), product.columns / kRun);
      }
    }
    if (threadIdx.x < kPanelRows && (expert >= 0 || !product.choices.chosen)) product.put(item, expert, row, sum);
  }
}

// Many items. A block has `kTile` rows and as many items of one expert, and each thread keeps some of their sums.

struct Items {
  const Product& product;
  Share share;

  COLIBRI_INLINE explicit Items(const Product& product) : product(product) {
    const int first = blockIdx.x * kTile;
    share = product.shares ? product.shares[blockIdx.x] : Share{0, first, smaller(kTile, *product.count - first)};
  }

  // Those past the share's end repeat its last.
  COLIBRI_INLINE int item(int index) const {
    const int at = share.first + smaller(index, share.count - 1);
    return product.order ? product.order[at] : at;
  }

  COLIBRI_INLINE void put(int index, int row, float sum) const {
    if (index < share.count) product.put(item(index), share.expert, blockIdx.y * kTile + row, sum);
  }

  COLIBRI_INLINE void clear_padding() const {
    if (product.shares) return;
    const int end = smaller<int>(kTile, product.items - share.first);
    for (int index = larger(share.count, 0) + threadIdx.x / kTile; index < end; index += kThreads / kTile) {
      product.put(share.first + index, -1, blockIdx.y * kTile + threadIdx.x % kTile, 0);
    }
  }
};

// A few runs of `kTile` rows or items. The padding gives each lane of a warp a bank of its own.
template <int Scales>
struct StagedRuns {
  static constexpr int kRuns = kThreads / kTile;

  alignas(16) uint32_t words[kTile][kRuns * kRun / 4 + 4];
  float scales[kRuns][Scales][kTile];
  float offsets[kRuns][Scales][kTile];  // Those of weights, or the sums of inputs that they multiply.

  COLIBRI_INLINE void put_words(int index, int run, const uint32_t* from) {
    COLIBRI_UNROLL for (int i = 0; i < kRun / 4; i += 4) {
      store(&words[index][run * kRun / 4 + i], FourWords{{from[i], from[i + 1], from[i + 2], from[i + 3]}});
    }
  }
};

// A warp has 32 rows and 16 items, as squares of eight for the tensor cores.
template <typename E>
class WarpSums {
 public:
  COLIBRI_INLINE void add(const StagedRuns<E::kScales>& weights, const StagedRuns<E::kScales>& inputs, int run) {
    // A dot product that starts from the bits of this float becomes a float by a subtraction, and no conversion.
    constexpr int32_t kBiasBits = 0x4b400000;
    constexpr float kBias = 0x1.8p23f;
    constexpr int kWords = kRun / 4 / E::kScales;
    COLIBRI_UNROLL for (int part = 0; part < E::kScales; ++part) {
      const int first_word = run * kRun / 4 + part * kWords + lane() % 4;
      for_each_square([&](int r, int c) {
        int32_t dots[2] = {kBiasBits, kBiasBits};
        COLIBRI_UNROLL for (int word = 0; word < kWords; word += 4) {
          const uint32_t values = inputs.words[first_item() + 8 * c + lane() / 4][first_word + word];
          warp_dot_bytes<!E::kOffset>(weights.words[row(r)][first_word + word], values, dots);
        }
        COLIBRI_UNROLL for (int i = 0; i < 2; ++i) {
          float& sum = sums_[r][c][i];
          const float scale = weights.scales[run][part][row(r)] * inputs.scales[run][part][item(c, i)];
          if (E::kOffset) {
            sum = multiply_add(-weights.offsets[run][part][row(r)], inputs.offsets[run][part][item(c, i)], sum);
          }
          sum = multiply_add(as_floats(dots[i]) - kBias, scale, sum);
        }
      });
    }
  }

  COLIBRI_INLINE void put(const Items& items) const {
    for_each_square([&](int r, int c) {
      COLIBRI_UNROLL for (int i = 0; i < 2; ++i) items.put(item(c, i), row(r), sums_[r][c][i]);
    });
  }

  static COLIBRI_INLINE int first_item() { return threadIdx.x / kWarp / 2 * 16; }

 private:
  static COLIBRI_INLINE int lane() { return threadIdx.x % kWarp; }
  static COLIBRI_INLINE int row(int r) { return threadIdx.x / kWarp % 2 * 32 + 8 * r + lane() / 4; }
  static COLIBRI_INLINE int item(int c, int i) { return first_item() + 8 * c + lane() % 4 * 2 + i; }

  template <typename Visitor>
  static COLIBRI_INLINE void for_each_square(Visitor visit) {
    COLIBRI_UNROLL for (int r = 0; r < 4; ++r) { COLIBRI_UNROLL for (int c = 0; c < 2; ++c) visit(r, c); }
  }

  float sums_[4][2][2] = {};
};

template <typename E>
COLIBRI_INLINE void multiply_integer_tile(const Product& product, const Items& items) {
  using Staged = StagedRuns<E::kScales>;
  __shared__ Staged weights, inputs;
  const int index = threadIdx.x % kTile, run = threadIdx.x / kTile, runs = product.columns / kRun;
  const Row<E> own_row = row_of<E>(product, items.share.expert, blockIdx.y * kTile + index);
  const Run* own_input = product.input<Run>(items.item(index), blockIdx.y * kTile);
  WarpSums<E> sums;
  for (int first = 0; first < runs; first += Staged::kRuns) {
    if (first + run < runs) {
      const Run input = load<Run>(own_input + first + run);
      Decoded decoded;
      own_row.decode(first + run, decoded);
      weights.put_words(index, run, decoded.words);
      inputs.put_words(index, run, input.words);
      COLIBRI_UNROLL for (int part = 0; part < E::kScales; ++part) {
        weights.scales[run][part][index] = decoded.scalings[part].scale;
        weights.offsets[run][part][index] = decoded.scalings[part].offset;
        inputs.scales[run][part][index] = input.scale;
        inputs.offsets[run][part][index] = E::kScales == 1 ? input.sum : input.half_sums[part];
      }
    }
    __syncthreads();
    const int count = sums.first_item() < items.share.count ? smaller(+Staged::kRuns, runs - first) : 0;
    for (int staged = 0; staged < count; ++staged) sums.add(weights, inputs, staged);
    __syncthreads();
  }
  sums.put(items);
}

template <typename E>
COLIBRI_INLINE void multiply_float_tile(const Product& product, const Items& items) {
  __shared__ Tile inputs, weights;
  __shared__ const float* starts[kTile];
  const Row<E> own_row = row_of<E>(product, items.share.expert, blockIdx.y * kTile + threadIdx.x % kTile);
  if (threadIdx.x < kTile) starts[threadIdx.x] = product.input<float>(items.item(threadIdx.x), blockIdx.y * kTile);
  Patch sums{};
  for (int first = 0; first < product.columns; first += kTile) {
    const int depth = smaller<int>(kTile, product.columns - first);
    __syncthreads();
    fill<true>(inputs, depth, [&](int k, int index) { return starts[index][first + k]; });
    fill<false>(weights, depth, [&](int k, int) { return own_row.weight(first + k); });
    __syncthreads();
    sums.add_product(inputs, weights, depth, items.share.count);
  }
  Patch::for_each([&](int r, int c) { items.put(Patch::row(r), Patch::column(c), sums.at[r][c]); });
}

template <typename E>
COLIBRI_INLINE void multiply_tile(const Product& product) {
  const Items items(product);
  items.clear_padding();
  if (items.share.count <= 0) return;
  if constexpr (E::kIsFloat) {
    multiply_float_tile<E>(product, items);
  } else {
    multiply_integer_tile<E>(product, items);
  }
}

}  // namespace

// Blocks: (some items, panel, matrix).
COLIBRI_KERNEL(multiply_few, kPanelThreads, Product product) { multiply_panel<Encoding>(product); }

// Blocks: (share, tile of rows, matrix).
COLIBRI_KERNEL(multiply_many, kThreads, Product product) { multiply_tile<Encoding>(product); }

// Blocks: (token).
COLIBRI_KERNEL(embed, 256, float* x, const uint8_t* slab, const int32_t* place, const int32_t* indices,
               int64_t slot_bytes, int rows, int columns, float scale) {
  const int index = indices[blockIdx.x];
  if (index < 0 || index >= rows) return;
  const Row<Encoding> row(slab + place[0] * slot_bytes + place[1], index, columns);
  float* out = x + int64_t{blockIdx.x} * columns;
  for (int column = threadIdx.x; column < columns; column += blockDim.x) out[column] = row.weight(column) * scale;
}

}  // namespace colibri
