// Finds the tilt whose KL is a given radius. The reference is balls/_kl/root.py, which derives the
// formulas, with the search of _solve/search.py.
//
// Far from the root, each pass gives a third-order step in log t, which is kept inside a bracket.
// Near it, a Taylor polynomial is solved in place of a last pass.
#pragma once

#include "cumulants.h"
#include "summary.h"

namespace wcgibbs {
namespace {

constexpr int kStepLimit = 100;
constexpr Real kHeadroom = 30;  // Exponents this far from 0 can be summed without overflow.
constexpr Real kCeiling = Limits::max() / (1 << 20);  // This t separates any two scaled losses.

// The tilt with the log-density t * (scaled loss - centre) - log_partition.
struct Tilt {
  Vec t, centre;
  Vec offset;  // The tilted mean less `centre`. Adding the two would round it.
  Vec log_partition, kl;
};

inline Tilt choose(Mask condition, const Tilt& a, const Tilt& b) {
  return {where(condition, a.t, b.t), where(condition, a.centre, b.centre),
          where(condition, a.offset, b.offset), where(condition, a.log_partition, b.log_partition),
          where(condition, a.kl, b.kl)};
}

struct Root {
  Tilt tilt;
  Vec steps;
  Mask found;
};

// The positive x with x exp(x) - expm1(x) = y, to a few per cent.
inline Vec inverse_kl_density(Vec y) {
  return log1p(sqrt(2 * y) + y / (3 + 0.6_r * max(rough_log(y), 0)));
}

// The t for a Poisson loss of the same variance and skew, but no more than the t at which the top
// atoms alone would spend the radius. A poor guess costs passes, never accuracy.
inline Vec guess(const Summary& s, Vec radius) {
  Vec per_variance = 1 / s.variance, gaussian = sqrt(2 * radius * per_variance);
  Vec skew = gaussian * s.third * per_variance;
  Vec poisson = inverse_kl_density(skew * skew / 2) / skew;
  Vec bulk = gaussian * where(skew > 1e-3_r, poisson, 1 - max(skew, -3) * (1 / 3.0_r));
  Vec capped = min(s.top_surprisal, 40);  // Past this the inverse grows as fast as its argument.
  Vec tail = inverse_kl_density(radius * exp(capped)) + (s.top_surprisal - capped) + radius;
  return min(bulk, tail / (s.top - s.mean));
}

// How much the KL grows from t to t * (1 + s).
inline Vec kl_growth(const Cumulants& c, Vec s) {
  Vec second = (c.k2 + c.k3) / 2, third = (2 * c.k3 + c.k4) * (1 / 6.0_r);
  return s * (c.k2 + s * (second + s * (third + s * c.k4 / 8)));
}

// The s at which the KL has grown by `shortfall`: series reversion, and then a Newton step.
inline Vec taylor_step(const Cumulants& c, Vec shortfall) {
  Vec second = (c.k2 + c.k3) / 2, third = (2 * c.k3 + c.k4) * (1 / 6.0_r), per_slope = 1 / c.k2;
  Vec x = shortfall * per_slope, a = second * per_slope, b = third * per_slope;
  Vec s = x * (1 - x * (a - x * (2 * a * a - b)));
  return s - (kl_growth(c, s) - shortfall) / (c.k2 + s * (2 * second + 3 * s * third));
}

// Whether that step's error is below rounding error. `height` is the top atoms' u less its mean.
inline Mask taylor_suffices(const Cumulants& c, Vec shortfall, Vec height) {
  Vec per_slope = 1 / c.k2, s = abs(shortfall * per_slope);
  Vec fourth = max(splat(1), c.k4 * per_slope + 3 * c.k2);
  Vec width = max(max(height, c.kl), 2 * sqrt(fourth));
  Mask small = (s * s) * (s * s) * width * fourth <= 24 * 16 * kEps;
  Mask centred = c.k1 * c.k1 <= 16 * c.k2;  // Otherwise the cumulants have lost digits.
  return small & centred & (s * width <= 1) & (s <= 0.1_r);
}

// The tilt at t * (1 + s), from the cumulants at t.
inline Tilt extrapolate(const Cumulants& c, Vec t, Vec centre, Vec s) {
  Vec mean = c.k1 + s * (c.k2 + s * (c.k3 / 2 + s * c.k4 * (1 / 6.0_r)));
  Vec rise = s * (c.k1 + s * (c.k2 / 2 + s * (c.k3 + s * c.k4 / 4) * (1 / 6.0_r)));
  return {t * (1 + s), centre, mean / t, c.log_partition + rise, c.kl + kl_growth(c, s)};
}

// A step in log t. It is Newton's for log(KL / (limit - KL)), which is nearly straight at both
// ends, corrected as if that function's slope changed exponentially.
inline Vec global_step(const Cumulants& c, Vec radius, Vec limit) {
  Vec shortfall = radius - c.kl, per_kl = 1 / c.kl, per_room = 1 / (limit - c.kl);
  Vec miss = log1p(shortfall * per_kl * (limit / (limit - radius)));
  Vec newton = miss / (c.k2 * (per_kl + per_room));
  Vec bend = newton * (2 + c.k3 / c.k2 + c.k2 * (per_room - per_kl));
  Mask usable = (bend > -0.9_r) & (abs(bend) > 1e-4_r);
  Vec step = newton * where(usable, log1p(bend) / bend, 1);
  // A step that does not head for the root is replaced by an infinite one that does.
  Vec side = where(shortfall > 0, 1, -1);
  return where((step * side > 0) & (per_room > 0), step, side * kInf);
}

// Keeps t between the points known to lie on each side of the root, and bisects when steps stall.
struct Bracket {
  Vec t, floor;
  Vec low = floor, high = splat(kInf), last_step = splat(kInf);
  Vec reach = splat(1.5);  // The limit on a step. It doubles whenever a step is cut to it.

  // Moves t by `step` in log t, which `least_reach` may let be longer than `reach`. Returns whether
  // the bracket has no room left.
  Mask advance(Vec step, Vec least_reach) {
    low = where(step > 0, t, low);
    high = where(step < 0, t, high);
    Mask closed = low > floor;  // Otherwise `low` was never tried.
    Vec longest = max(least_reach, reach);
    reach = where(abs(step) > longest, 2 * reach, reach);
    step = clip(step, -longest, longest);
    t = min(t * exp(step), kCeiling);
    // So near an end of the bracket, a pass would learn nothing.
    Vec margin = where(abs(step) > 1e-3_r, 5e-4_r, 0);
    Mask outside = (t < low * (1 + margin)) | (t > high * (1 - margin));
    Mask stalling = (abs(step) > 0.75_r * last_step) & closed;
    Mask bisect = (stalling | outside) & (high < kInf);
    if (any(bisect)) t = where(bisect, sqrt(low) * sqrt(high), t);
    last_step = where(bisect | (step == 0), kInf, abs(step));
    return (high <= low * (1 + 4 * kEps)) & closed;
  }
};

// Whether the top atoms are so light that the tilted masses may need a shift to stay in range.
inline Mask needs_shift(const Summary& s) { return s.top_surprisal + s.drop_cost > kHeadroom; }

// Searches in the `active` slots, whose radii must lie strictly between 0 and saturation.
inline Root find_tilt(const Batch& batch, const Summary& s, Vec radius, Mask active) {
  Root root{{Vec{}, s.mean, Vec{}, Vec{}, Vec{}}, Vec{}, Mask{}};
  if (!any(active)) return root;
  // Predicts the tilted mean at t. It rises by d KL / t, and this is the trapezoid rule for that.
  auto centre_for = [&](const Tilt& last, Vec t) {
    Vec predicted = last.centre + (last.offset + 2 * (radius - last.kl) / (last.t + t));
    // The mean is at least this, which keeps every exponent below the top's surprisal.
    return clip(predicted, max(s.mean, s.top - s.top_surprisal / t), s.top);
  };
  Vec floor = sqrt(2 * radius) / (s.top - s.bottom), shift{};  // Half Hoeffding's bound on t.
  Bracket bracket{min(max(guess(s, radius), floor), kCeiling), floor};
  Mask small = radius < kSmallRadius, shifts = needs_shift(s);

  for (int count = 1; count <= kStepLimit && any(active); ++count) {
    Vec t = bracket.t, centre = centre_for(root.tilt, t);
    auto totals = any(active & (small | shifts))
                      ? batch.reduce<Powers<true>>(active, t, s.scale, centre, s.log_unit, shift)
                      : batch.reduce<Powers<false>>(active, t, s.scale, centre, s.log_unit, shift);
    Cumulants c = cumulants_from(totals.sums, s.mass, shift, small);
    Vec shortfall = radius - c.kl, height = t * (s.top - centre) - c.k1;
    Mask close = taylor_suffices(c, shortfall, height);
    Tilt tilt = extrapolate(c, t, centre, only(close, taylor_step(c, shortfall)));

    // Far from the centre, the KL is a difference of two large terms. If their rounding hides even
    // the sign of the shortfall, the pass is repeated at the same t with a better centre.
    Mask repeat = abs(shortfall) <= 8 * kEps * (abs(c.k1) + abs(c.log_partition));
    if (any(repeat)) repeat &= t * abs(centre_for(tilt, t) - centre) > kSeriesRadius / 2;
    // So is a pass whose sums were out of range, with a better shift.
    Vec peak = only(shifts, totals.maxima[0]);
    Mask out_of_range = abs(peak - shift) > kHeadroom;
    shift = only(abs(peak) > kHeadroom, peak);
    repeat |= out_of_range;

    // Within rounding of saturation, the KL cannot tell one large t from another.
    Mask at_limit = s.top_surprisal - min(radius, c.kl) <= 32 * kEps * s.top_surprisal;
    Mask found = (close | at_limit | (abs(shortfall) <= 4 * kEps * radius)) & ~repeat;
    if (any(active & ~found)) {
      // The KL stays flat until t separates the largest losses, so allow one long step to there.
      Vec reach = only((shortfall > 0) & (height > 0), -rough_log(height));
      found |= bracket.advance(only(~repeat, global_step(c, radius, s.top_surprisal)), reach);
    }
    root.tilt = choose(active & ~out_of_range, tilt, root.tilt);
    root.steps = where(active, count, root.steps);
    root.found |= active & found;
    active &= ~found;
  }
  return root;
}

}  // namespace
}  // namespace wcgibbs
