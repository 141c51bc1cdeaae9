// Where a block lies in files, and the reading of one piece of it. The twin of store/readers/direct_reader.py.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace colibri {

constexpr int64_t kAlignment = 4096;  // As store/blocks.py.

// Whole pages of a file, and where they land in a slot. As `Span` in library.py.
struct Span {
  int64_t file_offset, slot_offset;
  int64_t needed_bytes;  // The file may end between these and the end of their last page.
  // For a file that must not have changed. Otherwise the size is negative.
  int64_t file_bytes, modified_ns;
  bool is_direct;
};

struct Piece {
  std::string path;
  Span span;

  int64_t nbytes() const { return (span.needed_bytes + kAlignment - 1) / kAlignment * kAlignment; }
};

// A block's spans, cut into pieces of about equal size.
class Source {
 public:
  explicit Source(int64_t most_piece_bytes) : most_piece_bytes_(most_piece_bytes) {}

  void add(const char* path, const Span& span);
  int32_t piece_count() const;
  Piece piece(int32_t index) const;

 private:
  int64_t step_bytes(const Span& span) const;
  int32_t piece_count(const Span& span) const;

  int64_t most_piece_bytes_;
  std::vector<Piece> spans_;
};

// The file is too short, has changed, or refuses direct reads. Python looks at it again, and has the words for it.
constexpr int kUnsuitableFile = -1;

// Gives zero, an `errno`, or `kUnsuitableFile`.
int read_piece(const Piece& piece, uint8_t* slot);

}  // namespace colibri
