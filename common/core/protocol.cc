#include "common/core/protocol.h"

#include <bit>
#include <cstring>
#include <string_view>
#include <type_traits>

namespace gradweld {
namespace {

static_assert(std::endian::native == std::endian::little, "Links carry little-endian bytes");

// Each message's layout is stated once, for both directions.
template <class Archive>
void Fields(Archive& archive, Proposal& p) {
  archive(p.action, p.name, p.route, p.local, p.average, p.root, p.clips, p.max_grad_norm, p.groups,
          p.group_of, p.samples, p.loss_scale, p.found_inf, p.present, p.steps);
}

template <class Archive>
void Fields(Archive& archive, Verdict& v) {
  archive(v.code, v.refusal, v.source, v.chunk_elements, v.active, v.steps, v.report);
}

// Walks a message's fields. `Transfer` copies raw bytes in its own direction.
template <class Transfer>
class Archive : public Transfer {
 public:
  template <class... T>
  void operator()(T&... fields) {
    (Field(fields), ...);
  }

 private:
  template <class T>
  void Field(T& field) {
    if constexpr (std::is_same_v<T, GroupOptions>) {
      GroupOptions::ForEach([&](const char*, auto member) { Field(field.*member); });
    } else if constexpr (std::is_same_v<T, bool>) {
      uint8_t byte = field ? 1 : 0;
      this->Copy(&byte, 1);
      if constexpr (Transfer::kReads) field = byte != 0;
    } else if constexpr (std::is_trivially_copyable_v<T>) {
      this->Copy(&field, sizeof field);
    } else {
      Sequence(field);
    }
  }

  template <class T>
  void Sequence(T& items) {
    auto count = static_cast<uint32_t>(items.size());
    Field(count);
    if constexpr (Transfer::kReads) items.resize(this->Plausible(count));
    if constexpr (std::is_arithmetic_v<typename T::value_type>) {
      this->Copy(items.data(), items.size() * sizeof items[0]);
    } else {
      for (auto& item : items) Field(item);
    }
  }
};

struct Writing {
  static constexpr bool kReads = false;
  void Copy(const void* from, size_t size) {
    if (size > 0) bytes.append(static_cast<const char*>(from), size);
  }
  std::string bytes;
};

struct Reading {
  static constexpr bool kReads = true;
  // A count that the remaining bytes cannot back is not allocated for.
  size_t Plausible(size_t count) {
    ok = ok && count <= rest.size();
    return ok ? count : 0;
  }
  void Copy(void* to, size_t size) {
    if (Plausible(size) == 0) return;
    std::memcpy(to, rest.data(), size);
    rest.remove_prefix(size);
  }
  std::string_view rest;
  bool ok = true;
};

template <class Message>
std::string EncodeMessage(const Message& message) {
  Archive<Writing> archive;
  Fields(archive, const_cast<Message&>(message));  // Writing changes nothing.
  return std::move(archive.bytes);
}

template <class Message>
bool DecodeMessage(const std::string& bytes, Message* message) {
  Archive<Reading> archive;
  archive.rest = bytes;
  Fields(archive, *message);
  return archive.ok && archive.rest.empty();
}

}  // namespace

const char* NameOf(Action action) {
  switch (action) {
    case Action::kAllReduce:
      return "all_reduce";
    case Action::kBroadcast:
      return "broadcast";
    case Action::kStep:
      return "optimizer step";
    case Action::kLoadState:
      return "loading optimizer state";
    case Action::kReadState:
      return "reading optimizer state";
    case Action::kReadReport:
      return "reading last_step";
  }
  return "an unknown operation";
}

std::vector<Phase> PhasesOf(const Proposal& proposal, const RouteSpec& spec) {
  if (proposal.action == Action::kAllReduce) {
    return {{.work = Phase::kReduce, .inputs = true, .values = false, .results = true}};
  }
  if (proposal.action == Action::kBroadcast) {
    return {{.work = Phase::kNothing, .inputs = false, .values = true, .results = true}};
  }
  if (!proposal.clips) {
    return {{.work = Phase::kUpdate, .inputs = true, .values = true, .results = true}};
  }
  // Where no sum is kept, the one rank lends its gradients a second time.
  return {{.work = Phase::kPrepare, .inputs = true, .values = false, .results = false},
          {.work = Phase::kUpdate, .inputs = !spec.keeps_sum, .values = true, .results = true}};
}

std::vector<uint8_t> TensorsWithPlane(const RouteSpec& spec, int plane) {
  std::vector<uint8_t> flags(spec.tensors.size());
  for (int t = 0; t < std::ssize(flags); ++t) flags[t] = spec.HasPlane(t, plane) ? 1 : 0;
  return flags;
}

std::string Encode(const Proposal& proposal) { return EncodeMessage(proposal); }
std::string Encode(const Verdict& verdict) { return EncodeMessage(verdict); }

bool Decode(const std::string& bytes, Proposal* proposal) {
  return DecodeMessage(bytes, proposal) && proposal->action <= Action::kReadReport;
}

bool Decode(const std::string& bytes, Verdict* verdict) { return DecodeMessage(bytes, verdict); }

}  // namespace gradweld
