// Runs a pass over several lanes, one in each slot of a vector.
//
// A pass is a struct of parameters whose `terms(atoms)` returns a `Totals`. The solver above this
// file sees only vectors of results, and never how the atoms were read.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "atoms.h"

namespace wcgibbs {
namespace {

constexpr int64_t kShortLane = 64;      // Lanes up to this size are read side by side.
constexpr int64_t kLongLane = 1 << 17;  // From this size, threads share each pass.
constexpr int64_t kShare = 1 << 15;     // A thread takes about this many atoms at a time.
constexpr int64_t kRun = 64 * kWidth;   // Longer sums are split in halves, to round less.

// Some terms to add up, and some to take the largest of.
template <size_t kSums, size_t kMaxima>
struct Totals {
  std::array<Vec, kSums> sums;
  std::array<Vec, kMaxima> maxima;

  static Totals none() {
    Totals empty{};
    empty.maxima.fill(splat(-kInf));
    return empty;
  }

  Totals& operator+=(const Totals& more) {
#pragma GCC unroll 8
    for (size_t k = 0; k < kSums; ++k) sums[k] += more.sums[k];
#pragma GCC unroll 8
    for (size_t k = 0; k < kMaxima; ++k) maxima[k] = max(more.maxima[k], maxima[k]);
    return *this;
  }

  // Combines all the slots of `spread` into one slot of this.
  void gather(int slot, const Totals& spread) {
    for (size_t k = 0; k < kSums; ++k) {
      double sum = 0;
      for (int j = 0; j < kWidth; ++j) sum += spread.sums[k][j];
      sums[k][slot] = sum;
    }
    for (size_t k = 0; k < kMaxima; ++k) {
      Real largest = -kInf;
      for (int j = 0; j < kWidth; ++j) largest = std::max<Real>(largest, spread.maxima[k][j]);
      maxima[k][slot] = largest;
    }
  }
};

template <class Pass>
using TotalsOf = decltype(std::declval<Pass>().terms(Equal{}));

inline int64_t ceil_divide(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The sum of `part(0)` to `part(count - 1)`, whose rounding error grows only as log(count).
template <class Part>
auto add_pairwise(int64_t count, const Part& part, int64_t first = 0) -> decltype(part(0)) {
  if (count == 1) return part(first);
  auto sum = add_pairwise(count / 2, part, first);
  sum += add_pairwise(count - count / 2, part, first + count / 2);
  return sum;
}

// The sum of `read(begin, end)` over a lane of this `size`, in ranges of `run` atoms. The threads
// take up to `max_parts` parts of it.
template <class Read>
auto add_ranges(int64_t size, int64_t run, int64_t max_parts, const Workers& workers, Read read) {
  auto one_run = [&](int64_t k) { return read(k * run, std::min(size, (k + 1) * run)); };
  int64_t runs = ceil_divide(size, run);
  if (size < kLongLane) return add_pairwise(runs, one_run);
  int64_t count = std::min({runs, size / kShare, max_parts});
  std::vector<decltype(one_run(0))> parts(count);
  workers(count, [&](int64_t k) {
    int64_t first = runs * k / count;
    parts[k] = add_pairwise(runs * (k + 1) / count - first, one_run, first);
  });
  return add_pairwise(count, [&](int64_t k) { return std::move(parts[k]); });
}

// The lanes have one size and one weighting. Slots may repeat a lane, as those of a sweep do.
class Batch {
 public:
  template <class LaneInSlot>
  Batch(const LaneInSlot& lane_in, const Workers& workers) : workers_(workers) {
    for (int j = 0; j < kWidth; ++j) lanes_[j] = lane_in(j);
    if (size() > kShortLane) return;
    transpose(losses_, [](const Lane& lane, int64_t i) { return lane.losses[i]; });
    if (weighting() == Weighting::kMask) {
      transpose(weights_, [](const Lane& lane, int64_t i) { return lane.weight(i); });
    } else if (weighting() != Weighting::kEqual) {
      transpose(weights_, [](const Lane& lane, int64_t i) { return lane.numbers()[i]; });
    }
  }

  static Batch of(const Lane& lane, const Workers& workers) {
    return Batch([&](int) { return lane; }, workers);
  }

  int64_t size() const { return lanes_[0].size; }
  Weighting weighting() const { return lanes_[0].weighting; }

  // Each slot's totals of `Pass{parameters...}`. They mean nothing in a slot that is not `active`.
  template <class Pass, class... Vecs>
  TotalsOf<Pass> reduce(Mask active, Vecs... parameters) const {
    if (size() <= kShortLane) return side_by_side(Pass{parameters...});
    TotalsOf<Pass> totals{}, spread{};
    for (int j = 0, last = -1; j < kWidth; ++j) {
      if (!active[j]) continue;
      bool repeats = last >= 0 && lanes_[j].losses == lanes_[last].losses &&
                     lanes_[j].weights == lanes_[last].weights &&
                     ((((Bits)parameters)[j] == ((Bits)parameters)[last]) && ...);
      if (!repeats) {
        Pass pass{splat(parameters[j])...};
        spread = add_ranges(size(), kRun, 1024, workers_, [&](int64_t begin, int64_t end) {
          return along(pass, lanes_[j], begin, end);
        });
      }
      totals.gather(j, spread);
      last = j;
    }
    return totals;
  }

 private:
  template <class Entry>
  void transpose(Vec* into, Entry entry) const {
    for (int64_t i = 0; i < size(); ++i) {
      Vec column{};
#pragma GCC unroll 16
      for (int j = 0; j < kWidth; ++j) column[j] = entry(lanes_[j], i);
      into[i] = column;
    }
  }

  // Each vector holds one atom of every lane.
  template <class Pass>
  [[gnu::flatten]] TotalsOf<Pass> side_by_side(const Pass pass) const {
    auto sum = TotalsOf<Pass>::none();
    if (weighting() == Weighting::kEqual) {
      for (int i = 0; i < size(); ++i) sum += pass.terms(Equal{losses_[i]});
    } else if (lanes_[0].has_logs()) {
      for (int i = 0; i < size(); ++i) sum += pass.terms(LogWeighted{losses_[i], weights_[i]});
    } else {
      for (int i = 0; i < size(); ++i) sum += pass.terms(Weighted{losses_[i], weights_[i]});
    }
    return sum;
  }

  // Each vector holds consecutive atoms of one lane.
  template <class Pass>
  [[gnu::flatten, gnu::noinline]] static TotalsOf<Pass> along(const Pass& pass, const Lane& lane,
                                                              int64_t begin, int64_t end) {
    auto sum = TotalsOf<Pass>::none();
    lane.for_each(begin, end, [&](auto atoms) { sum += pass.terms(atoms); });
    return {sum.sums, sum.maxima};  // A copy, so that the loop keeps `sum` in registers.
  }

  std::array<Lane, kWidth> lanes_;
  const Workers& workers_;
  Vec losses_[kShortLane], weights_[kShortLane];
};

}  // namespace
}  // namespace wcgibbs
