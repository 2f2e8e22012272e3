// Solves a long lane in one pass, if a sample of it gives a good first guess.
//
// The general solver makes two passes for its summary before it tilts anything. Here the sample's
// summary stands in for the lane's, and the tilting pass itself checks that it was safe to do so.
#pragma once

#include <optional>

#include "solution.h"

namespace wcgibbs {
namespace {

// `Powers`, `Extremes` and the mass, all in one pass.
template <bool kCareful>
struct Survey {
  Vec t, scale, centre, log_unit, shrink;

  template <class Atoms>
  Totals<8, 2> terms(Atoms atoms) const {
    auto p = Powers<kCareful>{t, scale, centre, log_unit, Vec{}}.terms(atoms).sums;
    Vec check = Extremes{shrink}.terms(atoms).sums[0];
    Vec x = only(atoms.live(), atoms.loss * scale - centre);
    return {{p[0], p[1], p[2], p[3], p[4], p[5], check, atoms.mass(log_unit)}, {x, -x}};
  }
};

// Evenly spaced groups of neighbouring atoms, since reading one atom fetches its neighbours too.
inline AtomList sample_of(const Lane& lane) {
  constexpr int64_t group = 16;
  int64_t count = std::clamp<int64_t>(lane.size / (64 * group), 512, 2048);
  bool equal = lane.weighting == Weighting::kEqual;
  AtomList sample{lane.weighting == Weighting::kMask ? Weighting::kWeights : lane.weighting,
                  std::vector<Real>(count * group), std::vector<Real>(equal ? 0 : count * group)};
  for (int64_t k = 0; k < count; ++k) {
    int64_t from = (lane.size - group) * k / (count - 1), to = k * group;
    std::copy_n(lane.losses + from, group, &sample.losses[to]);
    for (int i = 0; i < group && !equal; ++i) sample.weights[to + i] = lane.weight(from + i);
  }
  return sample;
}

// The solution, or nothing if the lane needs the general solver. All slots hold the same values.
inline std::optional<Solution> solve_from_sample(const Problem& problem, const Lane& lane,
                                                 Vec gamma, const Workers& workers) {
  AtomList sample = sample_of(lane);
  Mask all = ~Mask{};
  Batch few = Batch::of(sample.lane(), workers), whole = Batch::of(lane, workers);
  Summary s = summarize(few, all);
  Mask ordinary = (s.nonfinite == 0) & (s.drop_cost == 0) & ~s.empty & ~needs_shift(s);
  Root root = find_tilt(few, s, gamma, ordinary & (gamma > 0) & (gamma < 0.9_r * s.top_surprisal));
  if (!any(root.found)) return std::nullopt;

  Vec radius = gamma, shrink = Extremes::shrink_for(lane.size);
  for (int count = 1; count <= 3; ++count) {
    Vec t = root.tilt.t, centre = root.tilt.centre + root.tilt.offset;
    Mask small = radius < kSmallRadius;
    auto totals = any(small)
                      ? whole.reduce<Survey<true>>(all, t, s.scale, centre, s.log_unit, shrink)
                      : whole.reduce<Survey<false>>(all, t, s.scale, centre, s.log_unit, shrink);
    auto [p0, p1, p2, p3, p4, excess, check, mass] = totals.sums;
    auto [above, below] = totals.maxima;  // How far the scaled losses lie from the centre.
    s.log_mass = s.log_unit + log(mass);
    radius = radius_for(problem, gamma, s.log_mass);
    Cumulants c = cumulants_from({p0, p1, p2, p3, p4, excess}, mass, Vec{}, small);
    Vec shortfall = radius - c.kl;
    // A KL that is flat in t may be at saturation, which only the true summary can tell.
    Mask sound = is_finite(check) & (max(above, below) < 1024) & (c.k2 > 0.01_r * radius);
    if (!any(sound & (radius > 0) & (abs(shortfall) < c.k2 / 4))) break;
    root.tilt = extrapolate(c, t, centre, taylor_step(c, shortfall));
    if (any(taylor_suffices(c, shortfall, t * above - c.k1))) {
      root.steps = splat(count);
      // The root exists, so the sample's bounds on the radius and on the risk no longer apply.
      s.top_surprisal = s.top = splat(kInf);
      s.mean = splat(-kInf);
      return conclude(s, Regime(problem, s, gamma), root);
    }
  }
  return std::nullopt;
}

}  // namespace
}  // namespace wcgibbs
