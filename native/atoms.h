// Reads a lane's atoms, each a loss with a mass, a vector at a time.
//
// A pass is written once, for any of the three types of atom here. An atom is live if it has mass.
// Masses are measured in units of exp(log_unit), to keep their sums in range.
#pragma once

#include "problem.h"
#include "simd.h"

namespace wcgibbs {
namespace {

// Atoms of mass 1. They need no unit, so theirs is always 1.
struct Equal {
  Vec loss, weight = splat(1);

  Mask live() const { return ~Mask{}; }
  Mask valid() const { return ~Mask{}; }
  Vec mass(Vec) const { return weight; }
  Vec rough_log_mass() const { return Vec{}; }
  // `mass * exp(exponent)`, even if either factor alone would overflow or underflow.
  Vec tilted(Vec exponent, Vec) const { return exp(exponent); }
};

struct Weighted {
  Vec loss, weight;

  Mask live() const { return weight != 0; }
  Mask valid() const { return (weight >= 0) & (weight < kInf); }
  Vec mass(Vec log_unit) const { return weight * exp(-log_unit); }
  Vec rough_log_mass() const { return where(live(), rough_log(weight), -kInf); }
  Vec tilted(Vec exponent, Vec log_unit) const {
    Vec root = exp((exponent - log_unit) / 2);
    return only(live(), weight * root * root);
  }
};

struct LogWeighted {
  Vec loss, weight;

  Mask live() const { return weight != -kInf; }
  Mask valid() const { return weight < kInf; }
  Vec mass(Vec log_unit) const { return exp(weight - log_unit); }
  Vec rough_log_mass() const { return weight; }
  Vec tilted(Vec exponent, Vec log_unit) const { return exp((weight - log_unit) + exponent); }
};

// A log-unit near the log of the `heaviest` atom's mass.
inline Vec log_unit_for(Weighting weighting, Vec heaviest) {
  if (weighting == Weighting::kLogWeights) return heaviest;
  constexpr Real reach = 0.96_r * kBias * kLog2;  // The unit's reciprocal must not underflow.
  return round(clip(rough_log(heaviest), -reach, reach));
}

struct Lane {
  const Real* losses;
  const void* weights;
  Weighting weighting;
  int64_t size;

  bool has_logs() const { return weighting == Weighting::kLogWeights; }
  const uint8_t* mask() const { return static_cast<const uint8_t*>(weights); }
  const Real* numbers() const { return static_cast<const Real*>(weights); }

  // The weight of one atom, or its log if the lane has logs.
  Real weight(int64_t i) const {
    if (weighting == Weighting::kEqual) return 1;
    return weighting == Weighting::kMask ? mask()[i] != 0 : numbers()[i];
  }

  // Calls `visit` on each vector of atoms in a range. The last is padded with massless atoms.
  template <class Visit>
  void for_each(int64_t begin, int64_t end, Visit&& visit) const {
    int64_t i = begin, last = end - kWidth;
    if (weighting == Weighting::kEqual) {
      for (; i <= last; i += kWidth) visit(Equal{load(losses + i)});
    } else if (weighting == Weighting::kMask) {
      for (; i <= last; i += kWidth) visit(Weighted{load(losses + i), load(mask() + i)});
    } else if (weighting == Weighting::kWeights) {
      for (; i <= last; i += kWidth) visit(Weighted{load(losses + i), load(numbers() + i)});
    } else {
      for (; i <= last; i += kWidth) visit(LogWeighted{load(losses + i), load(numbers() + i)});
    }
    if (i == end) return;
    Vec loss{}, own = splat(has_logs() ? -kInf : 0);
    for (int j = 0; i + j < end; ++j) {
      loss[j] = losses[i + j];
      own[j] = weight(i + j);
    }
    has_logs() ? visit(LogWeighted{loss, own}) : visit(Weighted{loss, own});
  }
};

// A lane that owns its atoms.
struct AtomList {
  Weighting weighting;
  std::vector<Real> losses{}, weights{};

  void add(double loss, double weight) {
    losses.push_back(loss);
    weights.push_back(weight);
  }
  Lane lane() const { return {losses.data(), weights.data(), weighting, int64_t(losses.size())}; }
};

}  // namespace
}  // namespace wcgibbs
