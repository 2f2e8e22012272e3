// Checks the native solver without Python, so that it can run on an emulated processor.
//
// Each answer is checked by duality: the tilt at the solver's beta must have the radius as its KL,
// and beta * (radius + log E exp(loss / beta)) must be the solver's risk.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <thread>

#include "problem.h"

namespace {

using namespace wcgibbs;

int passed = 0, failed = 0;

const Workers on_two_threads = [](int64_t count, const Job& job) {
  if (count == 1) return job(0);
  auto every_other = [&](int64_t first) {
    for (int64_t k = first; k < count; k += 2) job(k);
  };
  std::thread other(every_other, 1);
  every_other(0);
  other.join();
};

template <class Real>
bool is_right(const Real* losses, const double* masses, int64_t size, double radius, double risk,
              double beta, int status) {
  long double total = 0, on_top = 0, tilted = 0, first = 0, second = 0, magnitude = 0;
  double top = -INFINITY;
  for (int64_t i = 0; i < size; ++i) top = masses[i] > 0 ? std::max<double>(top, losses[i]) : top;
  for (int64_t i = 0; i < size; ++i) {
    if (masses[i] == 0) continue;
    total += masses[i];
    on_top += losses[i] == top ? masses[i] : 0;
    double u = (losses[i] - top) / beta, term = masses[i] * std::exp(u);
    tilted += term;
    first += term * u;
    second += term * u * u;
    magnitude += term * std::abs(losses[i]);
  }
  if (total == 0) return status == kInfeasible && std::isnan(risk);
  if (radius >= std::log(total / on_top)) return status == kSaturated && risk == top;
  bool single = sizeof(Real) == 4;
  long double log_partition = std::log(tilted / total), mean = first / tilted;
  long double slope = second / tilted - mean * mean;  // Of the KL, in log beta.
  return status == kConverged &&
         std::abs(mean - log_partition - radius) <= (single ? 1e-3 : 1e-8) * slope &&
         std::abs(top + beta * (radius + log_partition) - risk) <=
             (single ? 1e-5 : 1e-11) * magnitude / tilted;
}

template <class Real>
void check(Solver* solve, Weighting weighting, int64_t lanes, int64_t size, int64_t radii) {
  std::mt19937 random(size);
  std::normal_distribution<double> normal;
  std::vector<Real> losses(lanes * size), weights(lanes * size), gammas(lanes * radii);
  std::vector<uint8_t> mask(lanes * size);
  std::vector<double> masses(lanes * size, 1);
  for (int64_t i = 0; i < lanes * size; ++i) {
    double z = normal(random), shapes[] = {z, std::exp(z), z > 1 ? 1.0 : 0.0, -1e20 * z * z};
    losses[i] = shapes[i / size % 4];
    if (weighting == Weighting::kEqual) continue;
    bool logs = weighting == Weighting::kLogWeights;
    mask[i] = random() % 8 != 0;
    double log_weight = mask[i] ? normal(random) : -INFINITY;
    weights[i] = logs ? log_weight : std::exp(log_weight);
    masses[i] = weighting == Weighting::kMask ? mask[i]
                : logs                        ? std::exp(1.0 * weights[i])
                                              : weights[i];
    if (!mask[i]) losses[i] = NAN;
  }
  for (Real& gamma : gammas) gamma = std::exp(std::uniform_real_distribution(-9.0, 1.5)(random));

  std::vector<Real> fields[kNumFields];
  std::vector<int32_t> status(gammas.size()), steps(gammas.size());
  const void* given = weighting == Weighting::kMask ? (void*)mask.data() : weights.data();
  Problem problem{{lanes},
                  size,
                  radii,
                  {losses.data(), {size}},
                  {given, {size}},
                  {gammas.data(), {radii}},
                  weighting,
                  false,
                  0,
                  {},
                  status.data(),
                  steps.data()};
  for (int k = 0; k < kNumFields; ++k) {
    fields[k].resize(gammas.size());
    problem.fields[k] = fields[k].data();
  }
  solve(problem, on_two_threads);
  for (int64_t k = 0; k < lanes * radii; ++k) {
    int64_t start = k / radii * size;
    double risk = fields[kRisk][k], beta = fields[kBeta][k];
    bool right = is_right(&losses[start], &masses[start], size, gammas[k], risk, beta, status[k]);
    ++(right ? passed : failed);
    if (right) continue;
    std::printf(
        "%zu bytes, weighting %d, size %d, lane %d, gamma %g: risk %.9g, beta %g, status %d\n",
        sizeof(Real), int(weighting), int(size), int(k / radii), gammas[k], risk, beta, status[k]);
  }
}

}  // namespace

int main() {
  Solvers best = best_solvers();
  // Lanes, atoms and radii, for: side by side; one by one; from a sample; on bins.
  const int64_t shapes[][3] = {
      {301, 5, 1}, {21, 64, 3}, {41, 1003, 2}, {3, 140001, 1}, {2, 170001, 4}};
  for (auto weighting :
       {Weighting::kEqual, Weighting::kMask, Weighting::kWeights, Weighting::kLogWeights}) {
    for (auto [lanes, size, radii] : shapes) {
      check<float>(best.for_float, weighting, lanes, size, radii);
      check<double>(best.for_double, weighting, lanes, size, radii);
    }
  }
  std::printf("With %s, %d answers are right and %d wrong\n", best.instructions, passed, failed);
  return failed > 0;
}
