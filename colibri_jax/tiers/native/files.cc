#include "files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace colibri {
namespace {

int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

#if defined(__APPLE__)
constexpr int kDirect = 0;
timespec modified(const struct stat& status) { return status.st_mtimespec; }
void avoid_cache(int fd) { fcntl(fd, F_NOCACHE, 1); }
void drop_cached(int, const Piece&) {}
#else
constexpr int kDirect = O_DIRECT;
constexpr int64_t kCompressedBytes = 128 << 10;  // As store/readers/direct_reader.py.
timespec modified(const struct stat& status) { return status.st_mtim; }
// Pages that the kernel reads ahead lie outside the range that is dropped afterwards.
void avoid_cache(int fd) { posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM); }
void drop_cached(int fd, const Piece& piece) {
  const int64_t start = piece.span.file_offset / kCompressedBytes * kCompressedBytes;
  const int64_t end = divide_up(piece.span.file_offset + piece.nbytes(), kCompressedBytes) * kCompressedBytes;
  posix_fadvise(fd, start, end - start, POSIX_FADV_DONTNEED);
}
#endif

int last_error() { return errno == EINVAL ? kUnsuitableFile : errno; }

bool is_unchanged(int fd, const Span& span) {
  if (span.file_bytes < 0) return true;
  struct stat status;
  if (fstat(fd, &status)) return false;
  const int64_t modified_ns = modified(status).tv_sec * int64_t{1'000'000'000} + modified(status).tv_nsec;
  return status.st_size == span.file_bytes && modified_ns == span.modified_ns;
}

int read_open_file(int fd, const Piece& piece, uint8_t* slot) {
  const Span& span = piece.span;
  for (int64_t done = 0; done < span.needed_bytes;) {
    const ssize_t count = pread(fd, slot + span.slot_offset + done, piece.nbytes() - done, span.file_offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return last_error();
    done += count;
    if (done < span.needed_bytes && (count == 0 || count % kAlignment)) return kUnsuitableFile;
  }
  return is_unchanged(fd, span) ? 0 : kUnsuitableFile;
}

}  // namespace

void Source::add(const char* path, const Span& span) { spans_.push_back({path, span}); }

int32_t Source::piece_count() const {
  int32_t count = 0;
  for (const Piece& whole : spans_) count += piece_count(whole.span);
  return count;
}

Piece Source::piece(int32_t index) const {
  auto whole = spans_.begin();
  for (; index >= piece_count(whole->span); ++whole) index -= piece_count(whole->span);
  const int64_t step = step_bytes(whole->span), start = index * step;
  Piece piece = *whole;
  piece.span.file_offset += start;
  piece.span.slot_offset += start;
  piece.span.needed_bytes = std::min(step, piece.span.needed_bytes - start);
  return piece;
}

int64_t Source::step_bytes(const Span& span) const {
  const int64_t fewest_pieces = divide_up(span.needed_bytes, most_piece_bytes_);
  return divide_up(divide_up(span.needed_bytes, fewest_pieces), kAlignment) * kAlignment;
}

int32_t Source::piece_count(const Span& span) const { return divide_up(span.needed_bytes, step_bytes(span)); }

int read_piece(const Piece& piece, uint8_t* slot) {
  // Opening costs microseconds, and a model has more files than a process may hold open.
  const int fd = open(piece.path.c_str(), O_RDONLY | O_CLOEXEC | (piece.span.is_direct ? kDirect : 0));
  if (fd < 0) return last_error();
  // Even with O_DIRECT: compressed btrfs, and ext4 with data=journal, accept it and cache all the same.
  avoid_cache(fd);
  const int error = read_open_file(fd, piece, slot);
  drop_cached(fd, piece);
  close(fd);
  return error;
}

}  // namespace colibri
