// The statistics of a lane that do not depend on the radius. The reference is _solve/summary.py.
#pragma once

#include "batch.h"

namespace wcgibbs {
namespace {

// The fields from `top` to `third` describe the scaled losses, `loss * scale`. The top atoms are
// those with the largest loss. Atoms whose loss is -inf are dropped: only `drop_cost` counts them.
struct Summary {
  Vec nonfinite;  // 0, or else inf if a live loss is inf, or NaN for any other invalid atom.
  Mask empty;     // Whether no atom has mass.
  Vec log_unit;
  Vec mass;  // In units of exp(log_unit).
  Vec log_mass;
  Vec scale;  // A power of two, so that scaling rounds nothing.
  Vec top, bottom, mean, variance, third;
  Vec top_surprisal;  // -log P(loss = top), which is the radius that saturates the ball.
  Vec drop_cost;      // -log P(loss > -inf), which is the radius that dropping uses up.

  // The point of the losses' range nearest to 0. Subtracting it costs no loss any digits.
  Vec origin() const { return clip(Vec{}, bottom, top); }
};

// Finds a sum that is finite unless some atom is not; the largest loss; minus the smallest finite
// loss; and the largest weight.
struct Extremes {
  Vec shrink;  // Small enough that a sum of finite losses times it cannot overflow.

  static Vec shrink_for(int64_t size) { return splat(0.5_r / size); }

  template <class Atoms>
  Totals<1, 3> terms(Atoms atoms) const {
    Mask live = atoms.live(), kept = live & (atoms.loss > -kInf);
    return {{where(atoms.valid(), only(live, atoms.loss), kNan) * shrink},
            {where(live, atoms.loss, -kInf), where(kept, -atoms.loss, -kInf), atoms.weight}};
  }
};

// Finds the mass of the top atoms, of the dropped ones and of the rest; the first three moments of
// the rest about `origin`; and the largest weight of a top atom.
struct Moments {
  Vec largest, scale, origin, log_unit;

  template <class Atoms>
  Totals<6, 1> terms(Atoms atoms) const {
    Mask on_top = atoms.loss >= largest, dropped = atoms.loss == -kInf;
    Mask below = atoms.live() & ~(on_top | dropped);
    Vec mass = atoms.mass(log_unit), rest = only(below, mass);
    Vec x = only(below, atoms.loss * scale - origin);
    return {
        {only(on_top, mass), only(dropped, mass), rest, rest * x, rest * x * x, rest * x * x * x},
        {where(on_top, atoms.weight, -kInf)}};
  }
};

// Brings the losses near 1, unless an outlier far below would then make the rest underflow.
inline Vec scale_for(Vec largest, Vec depth) {
  constexpr Real third = Limits::max_exponent / 3, widest = kBias - 1;
  Vec size = exponent_of(max(abs(largest), abs(depth)));
  Mask lopsided = size - exponent_of(where(largest == 0, 1, abs(largest))) > 2 * third;
  return power_of_two(clip(where(lopsided, third - 2, 0) - size, -widest, widest));
}

inline Summary summarize(const Batch& batch, Mask active) {
  auto extremes = batch.reduce<Extremes>(active, Extremes::shrink_for(batch.size()));
  auto [check] = extremes.sums;
  auto [largest, depth, heaviest] = extremes.maxima;
  Summary s;
  s.empty = (largest == -kInf) & (depth == -kInf);
  s.log_unit = log_unit_for(batch.weighting(), heaviest);
  s.scale = scale_for(largest, depth);
  s.top = largest * s.scale;
  s.bottom = -depth * s.scale;

  Vec origin = s.origin();
  auto moments = batch.reduce<Moments>(active, largest, s.scale, origin, s.log_unit);
  auto [top_mass, dropped, rest, first, second, third] = moments.sums;
  s.mass = top_mass + rest;
  s.log_mass = s.log_unit + log(s.mass);
  s.top_surprisal = log1p(rest / top_mass);
  // Top atoms so light that their masses may have underflowed are added again, in their own unit.
  if (Mask light = active & ~s.empty & (top_mass < 1e-17_r); any(light)) {
    Vec unit = log_unit_for(batch.weighting(), moments.maxima[0]);
    Vec own = batch.reduce<Moments>(light, largest, s.scale, origin, unit).sums[0];
    Vec log_odds = log(rest / own) + (s.log_unit - unit);
    Vec surprisal = where(log_odds > 40, log_odds, log1p(exp(log_odds)));
    s.top_surprisal = where(light, surprisal, s.top_surprisal);
  }

  Vec height = s.top - origin, per_mass = 1 / s.mass;
  Vec m1 = (first + top_mass * height) * per_mass;
  Vec m2 = (second + top_mass * height * height) * per_mass;
  Vec m3 = (third + top_mass * height * height * height) * per_mass;
  s.mean = clip(origin + m1, s.bottom, s.top);
  s.variance = max(m2 - m1 * m1, 0);
  s.third = m3 - m1 * (3 * m2 - 2 * m1 * m1);

  s.nonfinite = only(~is_finite(check), check);
  s.drop_cost = Vec{};
  if (Mask drops = check == -kInf; any(drops)) {
    // The cost is never 0, since a radius of 0 drops no atom, however light.
    Vec cost = where(s.empty, kInf, max(log1p(dropped * per_mass), Limits::min()));
    s.drop_cost = only(drops, cost);
    s.nonfinite = only(~(drops & (s.empty | is_finite(cost))), s.nonfinite);
  }
  return s;
}

}  // namespace
}  // namespace wcgibbs
