// One pass over the atoms: the cumulants of the loss under a tilt, and the tilt's KL.
//
// The tilt multiplies each mass by exp(u), where u = t * (scaled loss - centre). The reference is
// balls/_kl/cumulants.py.
#pragma once

#include "batch.h"

namespace wcgibbs {
namespace {

constexpr Real kSeriesRadius = 0.5;  // `kl_series` is exact to rounding up to this size.
constexpr Real kSmallRadius = 0.25;  // Below this, a KL needs the excess to keep its digits.

constexpr double kl_coefficient(int k) { return (k - 1) * inverse_factorial(k); }

// u exp(u) - expm1(u), for a small u.
inline Vec kl_series(Vec u) { return u * u * polynomial<kl_coefficient, 2, (kSingle ? 8 : 16)>(u); }

// Finds the sums of the tilted masses times u^0 to u^4. A careful pass divides those by exp(shift),
// and also finds the excess, which is the sum of mass * (u exp(u) - expm1(u)), and the peak, which
// is about the log of the largest tilted mass.
template <bool kCareful>
struct Powers {
  Vec t, scale, centre, log_unit, shift;

  template <class Atoms>
  Totals<6, 1> terms(Atoms atoms) const {
    // u must be finite, so that a tilted mass of 0 times u is 0.
    Vec u = only(atoms.live(), max(t * (atoms.loss * scale - centre), -Limits::max() / 4));
    Vec zeroth = atoms.tilted(kCareful ? u - shift : u, log_unit);
    Vec first = zeroth * u, second = first * u, third = second * u, excess{}, peak{};
    if (kCareful) {
      Vec mass = only(atoms.loss > -kInf, atoms.mass(log_unit));
      excess = where(abs(u) < kSeriesRadius, mass * kl_series(u), first - zeroth + mass);
      peak = (atoms.rough_log_mass() - log_unit) + u;
    }
    return {{zeroth, first, second, third, third * u, excess}, {peak}};
  }
};

// The cumulants k1 to k4 of u under the tilt. They are most accurate if k1 is near 0.
struct Cumulants {
  Vec log_partition, kl, k1, k2, k3, k4;
};

// `small` marks the slots whose radius is below kSmallRadius. They need a careful pass.
inline Cumulants cumulants_from(const std::array<Vec, 6>& sums, Vec mass, Vec shift, Mask small) {
  auto [zeroth, first, second, third, fourth, excess] = sums;
  Vec per_tilted = 1 / zeroth;
  Vec m1 = first * per_tilted, m2 = second * per_tilted;
  Vec m3 = third * per_tilted, m4 = fourth * per_tilted;
  Cumulants c;
  c.log_partition = log(zeroth / mass) + shift;
  c.kl = m1 - c.log_partition;
  // Near the reference that difference is all rounding error. There the KL is a sum of positive
  // terms, less a correction of second order in the log-partition.
  if (Mask near = small & (abs(c.log_partition) < kSeriesRadius) & (shift == 0); any(near)) {
    c.log_partition = where(near, log1p((first - excess) / mass), c.log_partition);
    c.kl = where(near, (excess - mass * kl_series(c.log_partition)) * per_tilted, c.kl);
  }
  c.k1 = m1;
  c.k2 = max(m2 - m1 * m1, 0);
  c.k3 = m3 - m1 * (3 * m2 - 2 * m1 * m1);
  c.k4 = m4 - m1 * (4 * m3 - m1 * (6 * m2 - 3 * m1 * m1)) - 3 * c.k2 * c.k2;
  return c;
}

}  // namespace
}  // namespace wcgibbs
