#include "worker/engine/rank_links.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "absl/strings/str_cat.h"

namespace gradweld {

absl::Status LostRank(int rank, const absl::Status& cause) {
  if (!absl::IsUnavailable(cause)) return Annotate(absl::StrCat("rank ", rank), cause);
  return absl::UnavailableError(
      absl::StrCat("rank ", rank, " exited, was killed or was cut off in mid-operation (",
                   cause.message(), ")"));
}

int64_t ChunkLimitOf(const Link& link, int64_t element_bytes) {
  return link.window() / (2 * element_bytes);
}

int RankLinks::Lender() const {
  const auto lender = std::ranges::find_if(links_, [](auto* link) { return link->host().lends(); });
  return lender == links_.end() ? -1 : static_cast<int>(lender - links_.begin());
}

int64_t RankLinks::ChunkLimit(int64_t element_bytes) const {
  int64_t limit = std::numeric_limits<int64_t>::max();
  for (const TensorLink* link : links_)
    limit = std::min(limit, ChunkLimitOf(link->tensors(), element_bytes));
  return limit;
}

void RankLinks::MoveTo(Stream& stream) const {
  for (const TensorLink* link : links_) link->MoveTo(stream);
}

Task RankLinks::Flush() {
  const auto flush = [&](int rank) { return links_[rank]->tensors().TryFlush(); };
  co_return co_await ForAll(flush);
}

Task RankLinks::ForAll(absl::FunctionRef<bool(int rank)> attempt, int lender) {
  pending_.resize(links_.size());
  std::iota(pending_.begin(), pending_.end(), 0);
  absl::Status failure;
  const auto failed = [&](int rank) {
    for (const Link* link : {&links_[rank]->host(), &links_[rank]->tensors()}) {
      if (!link->status().ok()) failure.Update(LostRank(rank, link->status()));
    }
    return !failure.ok();
  };
  co_await Until([&] {
    // What a GPU has yet to send to one rank may be what another is waiting for.
    for (const TensorLink* link : links_) link->Pump();
    if (lender >= 0 && failed(lender)) return true;
    std::erase_if(pending_, attempt);
    return pending_.empty() || std::ranges::any_of(pending_, failed);
  });
  co_return failure;
}

}  // namespace gradweld
