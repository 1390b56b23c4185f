#include "worker/collectives/matcher.h"

#include <algorithm>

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

Matcher::Mailbox Matcher::MailboxOf(int rank, const Submission& submission) {
  const Signature& signature = submission.signature;
  return {signature.collective == Collective::kSend ? signature.root : rank, signature.tag,
          submission.name};
}

Matcher::Match Matcher::AddPairwise(int rank, const Submission& submission,
                                    absl::FunctionRef<Pending*()> create) {
  const Signature& ours = submission.signature;
  std::deque<Pending*>& waiting = mailboxes_[MailboxOf(rank, submission)];
  const auto met = std::ranges::find_if(waiting, [&](const Pending* other) {
    const Signature& theirs = other->first().signature;
    if (theirs.collective == ours.collective) return false;
    const bool sending = ours.collective == Collective::kSend;
    const int wanted = sending ? theirs.root : ours.root;
    return wanted == kAnyRank || wanted == (sending ? rank : other->parties[0].rank);
  });
  if (met == waiting.end()) return {waiting.emplace_back(create()), false};
  Pending* const operation = *met;
  Withdraw(*operation);
  return {operation, true};
}

void Matcher::Withdraw(const Pending& operation) {
  const auto mailbox = mailboxes_.find(MailboxOf(operation.parties[0].rank, operation.first()));
  mailbox->second.erase(std::ranges::find(mailbox->second, &operation));
  if (mailbox->second.empty()) mailboxes_.erase(mailbox);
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
