#pragma once

// A floor is AdamW over flat arrays in one address space, with only the memory traffic that the job
// cannot avoid. Both programs take: ELEMENTS RANKS plain|clipping|mixed, and print milliseconds.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

struct Job {
  static std::optional<Job> Parse(int argc, char** argv) {
    if (argc != 4) {
      std::cerr << "usage: " << argv[0] << " ELEMENTS RANKS plain|clipping|mixed\n";
      return std::nullopt;
    }
    const std::string mode = argv[3];
    return Job{std::stoll(argv[1]), std::stoi(argv[2]), mode != "plain", mode == "mixed"};
  }

  int64_t elements;
  int ranks;
  bool clips;
  bool mixed;  // Gradients and weights have 16 bits, beside a master copy.
};

template <class Step>
void PrintMedian(Step step) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> times(11);
  for (double& time : times) {
    const Clock::time_point start = Clock::now();
    step();
    time = std::chrono::duration<double, std::milli>(Clock::now() - start).count();
  }
  std::sort(times.begin(), times.end());
  std::cout << times[times.size() / 2] << '\n';
}
