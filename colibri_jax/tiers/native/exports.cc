// The tier and the walk as C functions, for ctypes. library.py has their signatures.
#include "../../kernels/exports.h"
#include "tier.h"
#include "walk.h"

namespace colibri {

COLIBRI_EXPORT Tier* tier_new(const int64_t* sizes, int32_t blocks, const SlabMemory* slabs, int32_t slab_count,
                              std::atomic<int32_t>* slots, Pinning* pinning, Totals* totals) {
  return new Tier({sizes, sizes + blocks}, {slabs, slabs + slab_count}, slots, pinning, *totals);
}

COLIBRI_EXPORT void tier_delete(Tier* tier) { delete tier; }

COLIBRI_EXPORT void tier_begin_lease(Tier* tier, const Block* blocks, int32_t count, const Block* ahead,
                                     int32_t ahead_count, bool only_loads) {
  std::vector<Use> uses;
  for (int32_t index = 0; index < count; ++index) uses.push_back({blocks[index], 0});
  tier->begin_lease(uses, {ahead, ahead + ahead_count}, only_loads);
}

// `blocks` has room for all of the lease.
COLIBRI_EXPORT Taken tier_take(Tier* tier, Block* blocks, int32_t* count, bool together, double timeout_s) {
  Blocks taken;
  const Taken outcome = tier->take(taken, together, timeout_s);
  *count = std::copy(taken.begin(), taken.end(), blocks) - blocks;
  return outcome;
}

COLIBRI_EXPORT void tier_end_lease(Tier* tier) { tier->end_lease(); }
COLIBRI_EXPORT Block tier_failed_block(Tier* tier) { return tier->failed_block(); }
COLIBRI_EXPORT bool tier_rest(Tier* tier, double timeout_s) { return tier->rest(timeout_s); }

COLIBRI_EXPORT bool tier_reset(Tier* tier, const Block* hot, int32_t count, double timeout_s) {
  return tier->reset({hot, hot + count}, timeout_s);
}

COLIBRI_EXPORT bool tier_pin_if_whole(Tier* tier, Block block) { return tier->pin_if_whole(block); }
COLIBRI_EXPORT void tier_unpin(Tier* tier, const Block* blocks, int32_t count) {
  tier->unpin({blocks, blocks + count});
}
COLIBRI_EXPORT bool tier_claim(Tier* tier, Block block, double most_worth) { return tier->claim(block, most_worth); }

COLIBRI_EXPORT void tier_set_worth(Tier* tier, Block first, int32_t count, const double* worth) {
  tier->set_worth(first, count, worth);
}

COLIBRI_EXPORT void tier_set_limit(Tier* tier, int64_t nbytes) { tier->set_limit(nbytes); }

COLIBRI_EXPORT void tier_are_missing(Tier* tier, const Block* blocks, int32_t count, bool* answers) {
  std::transform(blocks, blocks + count, answers, [&](Block block) { return tier->is_missing(block); });
}

COLIBRI_EXPORT void tier_are_prefetching(Tier* tier, const Block* blocks, int32_t count, bool* answers) {
  std::transform(blocks, blocks + count, answers, [&](Block block) { return tier->is_prefetching(block); });
}

COLIBRI_EXPORT bool tier_start_fill(Tier* tier, Block block) { return tier->start_fill(block); }
COLIBRI_EXPORT bool tier_wait_for_fill(Tier* tier, double timeout_s) { return tier->wait_for_fill(timeout_s); }

COLIBRI_EXPORT void tier_set_accounts(Tier* tier, bool is_counting, bool is_tracing) {
  tier->set_accounts(is_counting, is_tracing);
}

COLIBRI_EXPORT int32_t tier_take_events(Tier* tier, Event* events, int32_t most) {
  return tier->take_events(events, most);
}

COLIBRI_EXPORT void tier_forget_sources(Tier* tier) { tier->forget_sources(); }
COLIBRI_EXPORT void tier_close(Tier* tier) { tier->close(); }
COLIBRI_EXPORT void tier_serve(Tier* tier, Errand* errand) { *errand = tier->serve(); }

COLIBRI_EXPORT void tier_locate(Tier* tier, Block block, const char* const* paths, const Span* spans, int32_t count,
                                int64_t most_piece_bytes) {
  auto source = std::make_shared<Source>(most_piece_bytes);
  for (int32_t index = 0; index < count; ++index) source->add(paths[index], spans[index]);
  tier->locate(block, std::move(source));
}

COLIBRI_EXPORT void tier_decline(Tier* tier, Block block) { tier->decline(block); }

COLIBRI_EXPORT void tier_finish(Tier* tier, Block block, bool is_whole, int64_t nbytes) {
  tier->finish(block, is_whole, nbytes);
}

COLIBRI_EXPORT Walk* walk_new(Tier* tier, const Policy* policy, int32_t* uses) {
  return new Walk(*tier, *policy, uses);
}
COLIBRI_EXPORT void walk_delete(Walk* walk) { delete walk; }

COLIBRI_EXPORT void walk_set_stages(Walk* walk, const Stage* stages, int32_t count, int32_t certain_ahead) {
  walk->set_stages({stages, stages + count}, certain_ahead);
}

COLIBRI_EXPORT void walk_begin(Walk* walk, double pass_number, int32_t tokens) { walk->begin(pass_number, tokens); }
COLIBRI_EXPORT void walk_end(Walk* walk) { walk->end(); }
COLIBRI_EXPORT Taken walk_status(Walk* walk) { return walk->status(); }
COLIBRI_EXPORT int32_t walk_stage(Walk* walk) { return walk->stage(); }

}  // namespace colibri
