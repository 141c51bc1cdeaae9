#include "products.h"

#include <algorithm>
#include <cstring>

#include "interleave.h"

namespace colibri {
namespace {

// Tokens go through a matrix this many at a time, so that their packed activations stay in cache and scratch
// stays small. A multiple of every set's tile. As GROUP_TOKENS in backend.py.
constexpr int64_t kGroupTokens = 192;
constexpr int64_t kHeadGroupTokens = 24;  // The same where each head has activations of its own. As in backend.py.

// Up to so many tokens, float weights go a panel at a time. For weights in panels, widening a strip starts to pay there
// on Zen 5. Weights in rows must be rearranged either way, so only the steps of decoding keep to panels.
constexpr int64_t kMostTokensByPanel = 56, kMostTokensByRearrangedPanel = 16;
// A strip is widened once for each batch of tokens. Batches are as large as leaves each thread a few tasks.
constexpr int64_t kMostStripTokens = 256, kLeastStripTokens = 48, kTasksPerThread = 4;

// A matrix in GGUF's layout is rearranged `count` panels at a time, so both layouts give the same bits.
Panel panel_of(const Matrix& matrix, int64_t index, int64_t count = 1) {
  const int64_t row_bytes = matrix.row_bytes();
  const uint8_t* from = matrix.bytes + index * kPanelRows * row_bytes;
  if (matrix.in_panels) return {from, matrix.codebook};
  thread_local std::vector<uint8_t> panel;
  if (const size_t needed = count * kPanelRows * row_bytes; panel.size() < needed) panel.resize(needed);
  for (int64_t row = 0; row < count * kPanelRows; row += kPanelRows) {
    const int64_t rows = std::min<int64_t>(kPanelRows, matrix.rows - index * kPanelRows - row);
    interleave(*matrix.codec, from + row * row_bytes, rows, row_bytes, panel.data() + row * row_bytes);
  }
  return {panel.data(), matrix.codebook};
}

Panel unpacked_panel_of(const Matrix& matrix, int64_t index) {
  struct alignas(64) Run {
    uint8_t bytes[kRun * kUnpackedBytes];
  };
  thread_local std::vector<Run> runs;
  if (const size_t needed = matrix.columns / kRun; runs.size() < needed) runs = std::vector<Run>(needed);
  auto* bytes = reinterpret_cast<uint8_t*>(runs.data());
  matrix.codec->unpack(panel_of(matrix, index), matrix.columns, bytes);
  return {bytes, nullptr};
}

// Some tokens' activations as a matrix's kernel takes them: [tile][run][token of the tile].
struct Operand {
  const Codec* codec;
  int64_t columns, tokens, tile_tokens;
  uint8_t* bytes = nullptr;

  Operand(const Team& team, const Matrix& matrix, int64_t tokens)
      : codec(matrix.codec), columns(matrix.columns), tokens(tokens), tile_tokens(team.kernels.tile_tokens) {}

  int64_t runs() const { return divide_up(columns, kRun); }
  int64_t size_bytes() const { return tokens * runs() * codec->run_bytes; }
  bool suits(const Matrix& matrix) const { return codec->pack == matrix.codec->pack; }

  // Pack one token's runs from `first_run` on, out of `count` values.
  void pack(int64_t token, int64_t first_run, const float* values, int64_t count) const {
    const int64_t first = token / tile_tokens * tile_tokens, size = std::min(tile_tokens, tokens - first);
    uint8_t* run = bytes + (first * runs() + first_run * size + token - first) * codec->run_bytes;
    codec->pack(values, count, run, size);
  }

  // One panel's outputs, written from column `column` of `out`.
  void multiply(const Matrix& matrix, int64_t panel, const RowsOf<float>& out, int64_t column) const {
    const bool unpacks = matrix.codec->unpack && tokens > matrix.codec->direct_tokens;
    const Panel weights = unpacks ? unpacked_panel_of(matrix, panel) : panel_of(matrix, panel);
    const auto multiply_tile = unpacks ? matrix.codec->multiply_unpacked : matrix.codec->multiply;
    const int rows = std::min<int64_t>(kPanelRows, matrix.rows - panel * kPanelRows);
    for (int64_t first = 0; first < tokens; first += tile_tokens) {
      const RowsOf<float> tile{out.base + column + (out.picks ? 0 : first * out.stride), out.stride,
                               out.picks ? out.picks + first : nullptr};
      multiply_tile(weights, columns, rows, bytes + first * runs() * codec->run_bytes,
                    std::min(tile_tokens, tokens - first), first == 0 && !unpacks, tile);
    }
  }
};

void allocate(Team& team, std::vector<Operand>& operands) {
  int64_t total = 0;
  for (const Operand& operand : operands) total += operand.size_bytes();
  uint8_t* next = team.scratch(total);
  for (Operand& operand : operands) operand.bytes = next, next += operand.size_bytes();
}

// Call `task(item, index)` for each index below `sizes[item]`, all as one job.
template <typename Task>
void for_each_of(Team& team, std::vector<int64_t> sizes, const Task& task) {
  for (size_t item = 1; item < sizes.size(); ++item) sizes[item] += sizes[item - 1];
  team.for_each(sizes.back(), [&](int64_t index) {
    const size_t item = std::upper_bound(sizes.begin(), sizes.end(), index) - sizes.begin();
    task(item, index - (item ? sizes[item - 1] : 0));
  });
}

// Some of the tokens that chose one expert.
struct Share {
  const Expert* expert;
  int64_t first, count;
};

void add_bias(const float* bias, int64_t first, int64_t count, float* values) {
  for (int64_t i = 0; bias && i < count; ++i) values[i] += bias[first + i];
}

// One panel's outputs for the operand's tokens, of which the first is `first_token` of the product.
void multiply_panel(const Operand& operand, const Product& product, int64_t panel, int64_t first_token) {
  const auto& [matrix, out, bias] = product;
  const int64_t column = panel * kPanelRows, rows = std::min<int64_t>(kPanelRows, matrix.rows - column);
  float* first_row = out.base + first_token * out.stride;
  operand.multiply(matrix, panel, {first_row, out.stride, nullptr}, column);
  for (int64_t token = 0; bias && token < operand.tokens; ++token) {
    add_bias(bias, column, rows, first_row + token * out.stride + column);
  }
}

// The same for as many panels as its codec takes at once.
void multiply_panels(const Operand& operand, const Product& product, int64_t first_panel, int64_t first_token) {
  const auto& [matrix, out, bias] = product;
  const int64_t column = first_panel * kPanelRows;
  const int64_t rows = std::min<int64_t>(matrix.codec->panels_at_once * kPanelRows, matrix.rows - column);
  float* corner = out.base + first_token * out.stride + column;
  matrix.codec->multiply_panels(panel_of(matrix, first_panel, divide_up(rows, kPanelRows)).bytes, matrix.columns, rows,
                                operand.bytes, operand.tokens, {corner, out.stride, nullptr});
  for (int64_t token = 0; bias && token < operand.tokens; ++token) {
    add_bias(bias, column, rows, corner + token * out.stride);
  }
}

bool gains_by_strips(const KernelSet& kernels, const Matrix& matrix, int64_t tokens) {
  if (!matrix.codec->multiply_strip) return false;
  if (!matrix.in_panels) return tokens > kMostTokensByRearrangedPanel;
  return tokens > kMostTokensByPanel && kernels.strip_rows > kPanelRows;  // Or one panel fills the registers as well.
}

// A thread's stretch of tasks keeps to one batch of tokens, which is then in its own cache, as for the operations on
// rows.
void linear_by_strip(Team& team, const float* x, int64_t tokens, const std::vector<Product>& products) {
  const int64_t strip_rows = team.kernels.strip_rows;
  std::vector<std::pair<const Product*, int64_t>> strips;
  for (const Product& product : products) {
    for (int64_t row = 0; row < product.matrix.rows; row += strip_rows) strips.emplace_back(&product, row);
  }
  const int64_t count = strips.size(), busy_batches = divide_up(kTasksPerThread * team.threads(), count);
  const int64_t batches =
      std::max(divide_up(tokens, kMostStripTokens), std::min(busy_batches, tokens / kLeastStripTokens));
  team.for_each(batches * count, [&](int64_t index) {
    const auto [product, row] = strips[index % count];
    const auto& [matrix, out, bias] = *product;
    const int64_t batch = index / count, first = batch * tokens / batches, end = (batch + 1) * tokens / batches;
    matrix.codec->multiply_strip({matrix.bytes + row * matrix.row_bytes(), matrix.in_panels,
                                  static_cast<int>(std::min(strip_rows, matrix.rows - row)),
                                  static_cast<int>(end - first), matrix.columns, x + first * matrix.columns,
                                  bias ? bias + row : nullptr, out.base + first * out.stride + row, out.stride});
  });
}

void run_shares(Team& team, const float* x, const std::vector<Share>& shares, float* outputs) {
  const Expert& model = *shares[0].expert;  // All are packed alike.
  const int64_t width = model.gate.columns, hidden = model.gate.rows, count = shares.size();

  // For each share: the input to its down matrix, to its gate, and to its up matrix if that needs another form.
  const bool one_input = Operand(team, model.gate, 0).suits(model.up);
  const int64_t stride = one_input ? 2 : 3;
  std::vector<Operand> operands;
  std::vector<int64_t> tokens;
  for (const Share& share : shares) {
    operands.emplace_back(team, model.down, share.count);
    operands.emplace_back(team, model.gate, share.count);
    if (!one_input) operands.emplace_back(team, model.up, share.count);
    tokens.push_back(share.count);
  }
  allocate(team, operands);

  for_each_of(team, tokens, [&](size_t item, int64_t token) {
    const float* row = x + shares[item].expert->tokens[shares[item].first + token] * width;
    for (int64_t input = 1; input < stride; ++input) operands[item * stride + input].pack(token, 0, row, width);
  });

  // One run of hidden values at a time, so that they go from the activation function straight into the operand.
  const int64_t runs = divide_up(hidden, kRun);
  team.for_each(count * runs, [&](int64_t index) {
    const Share& share = shares[index / runs];
    const Operand* own = &operands[index / runs * stride];
    const int64_t run = index % runs, size = std::min<int64_t>(kRun, hidden - run * kRun);
    float gate[kGroupTokens * kRun], up[kGroupTokens * kRun];
    if (size < kRun) std::fill_n(gate, share.count * kRun, 0.0f), std::fill_n(up, share.count * kRun, 0.0f);
    const auto multiply = [&](const Operand& input, const Matrix& matrix, float* out) {
      for (int64_t row = 0; row < size; row += kPanelRows) {
        input.multiply(matrix, (run * kRun + row) / kPanelRows, {out, kRun, nullptr}, row);
      }
    };
    multiply(own[1], share.expert->gate, gate);
    if (model.activation->operand_count > 1) multiply(own[stride - 1], share.expert->up, up);
    for (int64_t token = 0; token < share.count; ++token) {
      const Expert& expert = *share.expert;
      add_bias(expert.biases[0], run * kRun, size, gate + token * kRun);
      add_bias(expert.biases[1], run * kRun, size, up + token * kRun);
    }
    for (int64_t first = 0; first < share.count * kRun; first += kFormulaValues) {
      const Strided inputs[] = {{gate + first, 1}, {up + first, 1}};
      const int values = std::min<int64_t>(kFormulaValues, share.count * kRun - first);
      team.kernels.evaluate(*model.activation, inputs, values, gate + first);
    }
    for (int64_t token = 0; token < share.count; ++token) own[0].pack(token, run, gate + token * kRun, size);
  });

  const int64_t panels = divide_up(width, kPanelRows);
  team.for_each(count * panels, [&](int64_t index) {
    const Share& share = shares[index / panels];
    const int32_t* rows = share.expert->outputs.data() + share.first;
    const int64_t panel = index % panels, column = panel * kPanelRows;
    operands[index / panels * stride].multiply(share.expert->down, panel, {outputs, width, rows}, column);
    const float* bias = share.expert->biases[2];
    for (int64_t token = 0; bias && token < share.count; ++token) {
      add_bias(bias, column, std::min<int64_t>(kPanelRows, width - column), outputs + rows[token] * width + column);
    }
  });
}

}  // namespace

int64_t Matrix::row_bytes() const {
  int64_t group_bytes = 0;
  for (const Field& field : codec->fields) group_bytes += field.count * field.unit_bytes;
  return columns / codec->group_weights * group_bytes;
}

int64_t Matrix::size_bytes() const {
  return (in_panels ? divide_up(rows, kPanelRows) * kPanelRows : rows) * row_bytes();
}

void linear(Team& team, const float* x, int64_t tokens, const std::vector<Product>& products) {
  const auto gains = [&](const Product& product) { return gains_by_strips(team.kernels, product.matrix, tokens); };
  if (std::all_of(products.begin(), products.end(), gains)) {
    return linear_by_strip(team, x, tokens, products);
  }
  const int64_t width = products[0].matrix.columns;
  for (int64_t first = 0; first < tokens; first += kGroupTokens) {
    const int64_t count = std::min(kGroupTokens, tokens - first);
    std::vector<Operand> operands;
    std::vector<int64_t> operand_of, tasks;
    const auto task_panels = [&](const Product& product) {
      const Codec& codec = *product.matrix.codec;
      return codec.multiply_panels && count > team.kernels.tile_tokens ? codec.panels_at_once : 1;
    };
    for (const Product& product : products) {
      const auto suits = [&](const Operand& operand) { return operand.suits(product.matrix); };
      const size_t found = std::find_if(operands.begin(), operands.end(), suits) - operands.begin();
      if (found == operands.size()) operands.emplace_back(team, product.matrix, count);
      operand_of.push_back(found);
      tasks.push_back(divide_up(product.matrix.rows, task_panels(product) * kPanelRows));
    }
    allocate(team, operands);
    team.for_each(count, [&](int64_t token) {
      for (const Operand& operand : operands) operand.pack(token, 0, x + (first + token) * width, width);
    });
    for_each_of(team, tasks, [&](size_t item, int64_t task) {
      const int panels = task_panels(products[item]);
      (panels > 1 ? multiply_panels : multiply_panel)(operands[operand_of[item]], products[item], task * panels, first);
    });
  }
}

void linear_by_head(Team& team, const float* x, int64_t tokens, int64_t heads, const std::vector<Product>& products) {
  const int64_t width = products[0].matrix.columns, rows = products[0].out.stride / heads;
  std::vector<int64_t> panels;
  for (const Product& product : products) panels.push_back(product.matrix.rows / kPanelRows);
  for (int64_t first = 0; first < tokens; first += kHeadGroupTokens) {
    const int64_t count = std::min(kHeadGroupTokens, tokens - first);
    std::vector<Operand> operands(heads, Operand(team, products[0].matrix, count));
    allocate(team, operands);
    team.for_each(heads, [&](int64_t head) {
      for (int64_t token = 0; token < count; ++token) {
        operands[head].pack(token, 0, x + ((first + token) * heads + head) * width, width);
      }
    });
    for_each_of(team, panels, [&](size_t item, int64_t panel) {
      const int64_t head = (products[item].out.base - products[0].out.base + panel * kPanelRows) / rows;
      multiply_panel(operands[head], products[item], panel, first);
    });
  }
}

void run_experts(Team& team, const float* x, const std::vector<Expert>& experts, float* outputs) {
  std::vector<Share> shares;
  int64_t held = 0;
  for (const Expert& expert : experts) {
    const int64_t tokens = expert.tokens.size();
    for (int64_t first = 0; first < tokens; first += kGroupTokens) {
      const int64_t count = std::min(kGroupTokens, tokens - first);
      if (held + count > kGroupTokens) {
        run_shares(team, x, shares, outputs);
        shares.clear(), held = 0;
      }
      shares.push_back({&expert, first, count});
      held += count;
    }
  }
  if (held) run_shares(team, x, shares, outputs);
}

void decode_row(const Matrix& matrix, int64_t row, float* out) {
  matrix.codec->decode_row(panel_of(matrix, row / kPanelRows), matrix.columns, row % kPanelRows, out);
}

}  // namespace colibri
