#include "worker/collectives/matcher.h"

#include <numeric>

namespace gradweld {

Matcher::Match Matcher::Add(int rank, const Submission& submission,
                            absl::FunctionRef<Pending*()> create) {
  if (RowOf(submission.signature.collective).pairwise()) {
    return AddPairwise(rank, submission, create);
  }
  Line& line = lines_[submission.name];
  line.submitted.resize(ranks_);
  const uint64_t place = line.submitted[rank]++ - line.completed;
  if (place == line.operations.size()) line.operations.push_back(create());
  Pending* const operation = line.operations[place];
  if (std::ssize(operation->parties) + 1 < ranks_) return {operation, false};
  line.operations.pop_front();
  ++line.completed;
  if (line.operations.empty() && !submission.name.empty()) lines_.erase(submission.name);
  return {operation, true};
}

Matcher::Place Matcher::PlaceOf(int rank, const Submission& submission, uint64_t id) {
  const Signature& signature = submission.signature;
  const bool sends = signature.collective == Collective::kSend;
  return {sends ? signature.root : rank,
          signature.tag,
          submission.name,
          signature.collective,
          sends ? rank : signature.root,
          id};
}

Matcher::Match Matcher::AddPairwise(int rank, const Submission& submission,
                                    absl::FunctionRef<Pending*()> create) {
  Place from = PlaceOf(rank, submission, 0);
  auto& [receiver, tag, name, collective, sender, id] = from;
  const bool sends = collective == Collective::kSend;
  collective = sends ? Collective::kRecv : Collective::kSend;
  std::vector<int> senders = {sender, kAnyRank};
  if (sender == kAnyRank) {
    senders.resize(ranks_);
    std::iota(senders.begin(), senders.end(), 0);
  }
  Pending* oldest = nullptr;
  for (const int each : senders) {
    sender = each;
    const auto first = unmet_.lower_bound(from);
    if (first == unmet_.end()) continue;
    id = first->second->id;
    if (first->first == from && (oldest == nullptr || id < oldest->id)) oldest = first->second;
    id = 0;
  }
  if (oldest != nullptr) {
    Withdraw(*oldest);
    return {oldest, true};
  }
  Pending* const operation = create();
  unmet_[PlaceOf(rank, submission, operation->id)] = operation;
  return {operation, false};
}

void Matcher::Withdraw(const Pending& operation) {
  unmet_.erase(PlaceOf(operation.parties[0].rank, operation.first(), operation.id));
}

std::vector<int> Matcher::Missing(const Pending& operation) const {
  std::vector<int> missing;
  if (operation.ready) return missing;
  const Signature& signature = operation.first().signature;
  if (RowOf(signature.collective).pairwise()) {
    if (signature.root != kAnyRank) missing.push_back(signature.root);
    return missing;
  }
  std::vector<bool> here(ranks_);
  for (const Party& party : operation.parties) here[party.rank] = true;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (!here[rank]) missing.push_back(rank);
  }
  return missing;
}

}  // namespace gradweld
