// Which entries of a paged cache a token sees, and where each lies: `Entries` of ../operands.py. The GPU shares this.
#pragma once

#include "kernel_set.h"

namespace colibri {

// Each member takes 8 bytes, as a GPU's arguments do. A token's entries are counted from 0 by an *index*.
struct Entries {
  void *keys, *values;
  const int32_t *pages, *chosen;
  int64_t sequence_pages, page_entries, ratio, window, most_chosen, run;

  // How many entries the tokens up to this position have completed.
  int complete(int position) const { return (position + 1) / static_cast<int>(ratio); }

  int count(int token, int position) const {
    const int there = complete(position);
    if (!chosen) return window && window < there ? window : there;
    const int32_t* runs = chosen + token * most_chosen;
    int low = 0, high = most_chosen;  // The runs that have begun come first.
    while (low < high) {
      const int middle = (low + high) / 2;
      const bool has_begun = runs[middle] >= 0 && runs[middle] * run < there;
      has_begun ? low = middle + 1 : high = middle;
    }
    const int64_t lacking = low ? (runs[low - 1] + 1) * run - there : 0;
    return low * run - (lacking > 0 ? lacking : 0);
  }

  int entry(int token, int position, int index) const {
    const int there = complete(position), length = run;
    if (!chosen) return window && window < there ? there - window + index : index;
    const int64_t found = chosen[token * most_chosen + index / length] * run + index % length;
    return found < 0 ? 0 : found < there ? found : there - 1;
  }

  // Among all vectors of the cache. An entry is in the page of its last token.
  int64_t vector(int sequence, int kv_head, int kv_heads, int entry) const {
    const int each = ratio, last = entry * each + each - 1;
    const int64_t page = pages[sequence * sequence_pages + last / kPageTokens];
    return (page * kv_heads + kv_head) * page_entries + last % kPageTokens / each;
  }
};

}  // namespace colibri
