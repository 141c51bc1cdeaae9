// One token of the gated delta rule, for one head. A lane is one value column, and keys add up in order.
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

void delta(const DeltaHead& head) {
  int column = 0;
  for (; column + kAttentionVectors * kLanes <= head.value_width; column += kAttentionVectors * kLanes) {
    delta_columns<kAttentionVectors>(head, column, kLanes);
  }
  for (; column < head.value_width; column += kLanes) delta_columns<1>(head, column, head.value_width - column);
}

}  // namespace
}  // namespace colibri
