// The least of many numbers that keep changing: a tournament tree.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

namespace colibri {

constexpr double kUnranked = std::numeric_limits<double>::infinity();

// Changing an entry and finding the least both take logarithmic time. Entries start as `kUnranked`.
class Ranking {
 public:
  explicit Ranking(int32_t entries) {
    while (leaves_ < entries) leaves_ *= 2;
    least_.assign(2 * leaves_, kUnranked);
  }

  void set(int32_t entry, double rank) {
    for (int32_t node = leaves_ + entry; least_[node] != rank; node /= 2) {
      least_[node] = rank;
      if (node == kRoot) return;
      const int32_t sibling = node ^ 1;
      rank = std::min(rank, least_[sibling]);
    }
  }

  double least_rank() const { return least_[kRoot]; }

  // The first of those that tie.
  int32_t least_entry() const {
    int32_t node = kRoot;
    while (node < leaves_) node = least_[2 * node] == least_[node] ? 2 * node : 2 * node + 1;
    return node - leaves_;
  }

  // How many entries rank below `rank`, counting no further than `most`.
  int32_t count_below(double rank, int32_t most, int32_t node = kRoot) const {
    if (most <= 0 || least_[node] >= rank) return 0;
    if (node >= leaves_) return 1;
    const int32_t left = count_below(rank, most, 2 * node);
    return left + count_below(rank, most - left, 2 * node + 1);
  }

 private:
  static constexpr int32_t kRoot = 1;

  int32_t leaves_ = 1;
  std::vector<double> least_;  // Node n holds the lesser of nodes 2n and 2n + 1. The entries start at `leaves_`.
};

}  // namespace colibri
