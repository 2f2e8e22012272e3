// Turns gamma into a radius, and a root into a solution with its status. The references are
// _worst_case/driver.py and _solve/regimes.py.
#pragma once

#include "root.h"

namespace wcgibbs {
namespace {

inline Vec snap(Vec value, Vec tolerance) { return only(~(abs(value) <= tolerance), value); }

// The radius around the normalised atoms that gamma amounts to.
inline Vec radius_for(const Problem& problem, Vec gamma, Vec log_mass) {
  if (!problem.absolute) return gamma;
  Vec rounding = splat(problem.rounding);
  log_mass = snap(log_mass, rounding);
  return snap(gamma + log_mass, only(log_mass != 0, rounding * max(abs(log_mass) / 8, 1)));
}

// What is known of a solve before any search.
struct Regime {
  Vec radius;  // What is left once the losses of -inf have been dropped.
  Vec status;  // kConverged means that there is a root to look for.
  Mask stuck;  // Whether the ball is too small to drop those losses, so that its risk is -inf.

  Regime(const Problem& problem, const Summary& s, Vec gamma) {
    Vec cost = only(is_finite(s.drop_cost), s.drop_cost);
    Vec whole = radius_for(problem, gamma, s.log_mass + cost);
    radius = snap(whole - s.drop_cost, 8 * kEps * cost);
    stuck = (s.drop_cost > 0) & (whole >= 0) & ~(radius >= 0) & (s.nonfinite == 0);
    // Each line overrides those above it.
    status = where(radius >= s.top_surprisal * (1 - 4 * kEps), kSaturated, kConverged);
    status = where(radius <= 0, kReference, status);
    status = where(is_nan(radius) | (s.nonfinite != 0), kNonfinite, status);
    status = where(s.empty | (radius < 0), kInfeasible, status);
    status = where(is_nan(s.nonfinite) | stuck, kNonfinite, status);
  }

  Mask is(Status other) const { return status == Real(other); }
};

struct Solution {
  Vec fields[kNumFields];
  Vec status, steps;
};

inline Solution conclude(const Summary& s, const Regime& regime, const Root& root) {
  Vec zero{}, nan = splat(kNan), limit = s.top_surprisal;
  Tilt tilt = root.tilt;
  // The risk's slope in the radius is 1 / t, which corrects for the search's small miss.
  tilt.offset += only(root.found, (regime.radius - tilt.kl) / tilt.t);
  tilt.kl = where(root.found, regime.radius, tilt.kl);
  tilt = choose(regime.is(kConverged), tilt, {nan, nan, nan, nan, nan});
  tilt = choose(regime.is(kReference), {zero, s.mean, zero, zero, zero}, tilt);
  tilt = choose(regime.is(kSaturated), {splat(kInf), s.top, zero, -limit, limit}, tilt);

  // In this order of arguments, a NaN stays NaN.
  Vec risk = min(s.top, max(s.mean, tilt.centre + tilt.offset)) / s.scale;
  Mask failed = regime.is(kInfeasible) | regime.is(kNonfinite);
  Vec status = where(~failed & ~is_finite(risk), kInaccurate, regime.status);
  status = where(regime.is(kConverged) & ~root.found, kMaxSteps, status);
  Mask unbounded = (s.nonfinite == kInf) & regime.is(kNonfinite) & (regime.radius >= 0);
  risk = where(regime.stuck, -kInf, where(unbounded, kInf, risk));
  Vec beta = (1 / tilt.t) / s.scale;
  return {{risk, beta, s.log_mass, tilt.t, tilt.centre, tilt.offset, tilt.log_partition, tilt.kl,
           s.scale},
          status,
          root.steps};
}

}  // namespace
}  // namespace wcgibbs
