// Compresses a long lane into a few atoms that have nearly the same worst case at every radius.
//
// The atoms in each bin are replaced by two that have the same mass and first three moments. The
// references are _solve/binning.py and _solve/grids.py.
#pragma once

#include "root.h"

namespace wcgibbs {
namespace {

// Bins widen geometrically with the distance below the largest loss, as the gaps between
// floating-point numbers do, so a loss's bin can be read from the bits of that distance.
constexpr int kOctaves = 20, kBinBits = kSingle ? 5 : 10;
constexpr int kNumBins = (kOctaves << kBinBits) + 2;
constexpr Real kBinTolerance = kSingle ? 1e-4 : 1e-10;  // The relative error that bins may cause.

class Grid {
 public:
  explicit Grid(Vec extent) {
    Vec finest = power_of_two(exponent_of(extent) + (1 - kOctaves));
    first_ = ((Bits)finest >> kDropped) - 2;
    least_ = (Vec)((Bits)finest - 1);
  }

  // Bin 0 holds only the largest loss, and bin 1 the other distances below the finest octave.
  Bits bin_of(Vec distance) const {
    return (Bits)(distance > 0) & (((Bits)max(distance, least_) >> kDropped) - first_);
  }

  // The distance at which a bin begins.
  double edge(int bin) const { return bin < 2 ? 0 : ((Vec)((first_ + bin) << kDropped))[0]; }

 private:
  static constexpr int kDropped = kMantissa - kBinBits;
  Bits first_;
  Vec least_;
};

// For each bin, the sums of mass * x^0 to x^3, where x is the loss less the bin's anchor.
struct Histogram {
  std::vector<std::array<double, 4>> rows;

  Histogram& operator+=(const Histogram& more) {
    for (int bin = 0; bin < kNumBins; ++bin) {
      for (int k = 0; k < 4; ++k) rows[bin][k] += more.rows[bin][k];
    }
    return *this;
  }
};

// All slots of the summary describe the one lane. Losses here are `loss * scale - origin`.
class Binned {
 public:
  // Masses are added, not their logs, so a very light top atom would vanish.
  static bool suits(const Summary& s) {
    Mask representable = s.top_surprisal + s.drop_cost < 0.75_r * kBias * kLog2;
    return any((s.nonfinite == 0) & ~s.empty & (s.top > s.bottom) & representable);
  }

  Binned(const Lane& lane, const Summary& s, const Workers& workers)
      : origin_(s.origin()), workers_(workers) {
    Vec top = s.top - origin_;
    Grid grid(top - (s.bottom - origin_));
    auto low = [&](int bin) { return top[0] - grid.edge(bin + 1); };
    auto high = [&](int bin) { return top[0] - grid.edge(bin); };
    // Moments are taken about the bin's point nearest the mean, so that they keep their digits even
    // if most of the mass is in one bin.
    std::vector<double> anchors(kNumBins);
    for (int bin = 0; bin < kNumBins; ++bin) {
      anchors[bin] = std::clamp<double>((s.mean - origin_)[0], low(bin), high(bin));
    }
    Histogram sums = add_ranges(lane.size, 1 << 16, 32, workers, [&](int64_t begin, int64_t end) {
      return tabulate(lane, begin, end, s, grid, anchors.data());
    });
    for (int bin = 0; bin < kNumBins; ++bin) {
      if (sums.rows[bin][0] > 0)
        add_bin(sums.rows[bin], s.mass[0], anchors[bin], low(bin), high(bin));
    }
    summary_ = summarize(Batch::of(pairs_.lane(), workers), ~Mask{});
  }

  // The roots for the true atoms. One is found only if binning changed it by little.
  Root find_tilt(Vec radius, Mask active) const {
    active &= (summary_.nonfinite == 0) & (radius < summary_.top_surprisal * (1 - 4 * kEps));
    Root root = wcgibbs::find_tilt(Batch::of(pairs_.lane(), workers_), summary_, radius, active);
    Tilt& tilt = root.tilt;
    Vec t = tilt.t * summary_.scale, centre = tilt.centre / summary_.scale;
    Vec log_unit = tilt.log_partition - 4 * log(t);
    Batch errors = Batch::of(errors_.lane(), workers_);
    Vec error = errors.reduce<Powers<false>>(active, t, splat(1), centre, log_unit, Vec{}).sums[0];
    root.found &= error <= kBinTolerance * min(tilt.kl, 1);

    Vec moved = origin_ + centre, rounded_off = (origin_ - moved) + centre;
    tilt = {t, moved, tilt.offset / summary_.scale + rounded_off,
            tilt.log_partition + t * rounded_off, tilt.kl};
    return root;
  }

 private:
  [[gnu::flatten]] Histogram tabulate(const Lane& lane, int64_t begin, int64_t end,
                                      const Summary& s, const Grid grid,
                                      const double* anchors) const {
    Histogram table{std::vector<std::array<double, 4>>(kNumBins)};
    auto* rows = table.rows.data();
    const Vec scale = s.scale, origin = origin_, top = s.top - origin, log_unit = s.log_unit;
    lane.for_each(begin, end, [&](auto atoms) {
      Mask kept = atoms.live() & (atoms.loss > -kInf);
      Vec loss = where(kept, atoms.loss * scale - origin, top);
      Vec mass = only(kept, atoms.mass(log_unit));
      Bits bins = grid.bin_of(top - loss);
      for (int j = 0; j < kWidth; ++j) {
        double x = loss[j] - anchors[bins[j]], first = mass[j] * x, second = first * x;
        double powers[] = {mass[j], first, second, second * x};
        for (int k = 0; k < 4; ++k) rows[bins[j]][k] += powers[k];
      }
    });
    return table;
  }

  // Adds a bin's two-point Gauss rule, with both points kept inside the bin.
  void add_bin(const std::array<double, 4>& sums, double total, double anchor, double low,
               double high) {
    double m1 = sums[1] / sums[0], m2 = sums[2] / sums[0], m3 = sums[3] / sums[0];
    double mean = anchor + m1, variance = std::max(m2 - m1 * m1, 0.0), share = sums[0] / total;
    double lean = variance > 0 ? (m3 - m1 * (3 * m2 - 2 * m1 * m1)) / (2 * variance) : 0;
    double room = std::max(lean > 0 ? high - mean : mean - low, 0.0);
    double far = std::min(std::abs(lean) + std::sqrt(lean * lean + variance), room);
    if (far > 0) {
      double near = std::min(variance / far, far), side = lean > 0 ? 1 : -1;
      pairs_.add(std::min(mean + side * far, high), share * near / (near + far));
      pairs_.add(std::min(mean - side * near, high), share * far / (near + far));
    } else {
      pairs_.add(std::min(mean, high), share);
    }
    // The rule's error in the mean of exp(t * loss) is about t^4 times this weight times
    // exp(t * (mean + width)). The 360 is exact for losses spread evenly over the bin, and kEps
    // allows for a variance that has rounded to 0.
    double width = high - low, spread = variance + kEps * width * width;
    errors_.add(mean + width, std::log(share * spread / 360) + 2 * std::log(width));
  }

  Vec origin_;
  const Workers& workers_;
  AtomList pairs_{Weighting::kWeights}, errors_{Weighting::kLogWeights};
  Summary summary_;
};

}  // namespace
}  // namespace wcgibbs
