// One token of a recurrent layer, for one head. A lane is one value column, and keys add up in order.
#pragma once

namespace colibri {
namespace {

template <int Vectors>
COLIBRI_INLINE void delta_columns(const DeltaHead& head, int column, int lanes) {
  const auto cell = [&](int key, int v) { return head.state + key * head.value_width + column + v * kLanes; };
  F32 recalled[Vectors] = {}, change[Vectors], out[Vectors] = {};
  for (int key = 0; key < head.key_width; ++key) {
    COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) {
      recalled[v] = multiply_add(load_first<F32>(cell(key, v), lanes), splat(head.key[key]), recalled[v]);
    }
  }
  COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) {
    change[v] = (load_first<F32>(head.value + column + v * kLanes, lanes) - recalled[v] * head.decay) * head.strength;
  }
  for (int key = 0; key < head.key_width; ++key) {
    COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) {
      const F32 state =
          multiply_add(change[v], splat(head.key[key]), load_first<F32>(cell(key, v), lanes) * head.decay);
      store_first(cell(key, v), state, lanes);
      out[v] = multiply_add(state, splat(head.query[key]), out[v]);
    }
  }
  COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) store_first(head.output + column + v * kLanes, out[v], lanes);
}

template <int Vectors>
COLIBRI_INLINE void recur_columns(const RecurrentHead& head, int column, int lanes) {
  const auto cell = [&](int key, int v) { return head.state + key * head.value_width + column + v * kLanes; };
  F32 written[Vectors], recalled[Vectors] = {}, out[Vectors] = {};
  for (int key = 0; head.strength && key < head.key_width; ++key) {
    const F32 factor = splat(head.decays[key] * head.key[key]);
    COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) {
      recalled[v] = multiply_add(load_first<F32>(cell(key, v), lanes), factor, recalled[v]);
    }
  }
  COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) {
    written[v] = load_first<F32>(head.value + column + v * kLanes, lanes);
    if (head.strength) written[v] = (written[v] - recalled[v]) * *head.strength;
  }
  for (int key = 0; key < head.key_width; ++key) {
    const F32 decay = splat(head.decays[key]), own_key = splat(head.key[key]), query = splat(head.query[key]);
    COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) {
      const F32 state = multiply_add(written[v], own_key, load_first<F32>(cell(key, v), lanes) * decay);
      store_first(cell(key, v), state, lanes);
      out[v] = multiply_add(state, query, out[v]);
    }
  }
  COLIBRI_UNROLL for (int v = 0; v < Vectors; ++v) store_first(head.output + column + v * kLanes, out[v], lanes);
}

// Call `visit(Size<vectors>, column, lanes of each)` for all columns.
template <typename Visitor>
COLIBRI_INLINE void for_columns(int width, Visitor visit) {
  int column = 0;
  for (; column + kAttentionVectors * kLanes <= width; column += kAttentionVectors * kLanes) {
    visit(Size<kAttentionVectors>{}, column, kLanes);
  }
  for (; column < width; column += kLanes) visit(Size<1>{}, column, width - column);
}

void delta(const DeltaHead& head) {
  for_columns(head.value_width, [&](auto vectors, int column, int lanes) COLIBRI_INLINE_LAMBDA {
    delta_columns<decltype(vectors)::value>(head, column, lanes);
  });
}

void recur(const RecurrentHead& head) {
  for_columns(head.value_width, [&](auto vectors, int column, int lanes) COLIBRI_INLINE_LAMBDA {
    recur_columns<decltype(vectors)::value>(head, column, lanes);
  });
}

}  // namespace
}  // namespace colibri
