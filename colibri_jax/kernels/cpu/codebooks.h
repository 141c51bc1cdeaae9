// The codebooks that calls bring along, copied once to where vector loads do not straddle cache lines.
#pragma once

#include <cstring>
#include <map>
#include <mutex>

#include "kernel_set.h"

namespace colibri {

// Null for an encoding that has none. An encoding's codebook never changes, so the first one seen is kept.
inline const Codebook* aligned_codebook(const Codec& codec, const void* packed) {
  if (!codec.codebook_bytes) return nullptr;
  static std::mutex mutex;
  static auto& kept = *new std::map<int, Codebook>;  // Never freed: a product may be running as the process exits.
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = kept.try_emplace(codec.ggml_type);
  auto* bytes = reinterpret_cast<uint8_t*>(&entry->second);
  if (is_new) std::memcpy(bytes + offsetof(Codebook, levels), packed, codec.codebook_bytes);
  return &entry->second;
}

}  // namespace colibri
