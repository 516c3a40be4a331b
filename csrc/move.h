// One projected-gradient move: shrink the perturbation in its norm, and push it along the gradient just far
// enough that the linearised margin meets its aim, inside the box. "Just far enough" is a search on one number.
#pragma once

#include "lane.h"

namespace fastrob {

// The share of the box's remaining fall that a move may always take, and the most, which jumps between corners.
constexpr float kLeastTrust = 0.3f;
constexpr double kFullTrust = 0.99999;
// Far past the boundary, the direction is still improved as if this share of the fall were to spare.
constexpr float kSpare = 0.1f;
// L-infinity: steps level off for gradients above the mean over this, towards a step along the sign.
constexpr float kSoften = 1.5f;
// L-infinity: elements drift out to the cube's faces, which costs no norm and wakes dead units.
constexpr float kDrift = 0.2f;

// What one pass over the perturbation and the mean gradient tells.
template <class T>
struct Survey {
  T norm;      // of the perturbation
  T squares;   // its sum of squares
  T fall;      // the linearised fall of the margin from x to here
  T reserve;   // the further fall that the box allows
  T steepness;  // dual norm of the gradient, over the elements that can still follow it
  T mean_slope;  // mean size of the gradient over the movable elements
  bool linear;  // the new gradient equals the mean: the model is linear here
};

template <int P, class V>
FASTROB_FN V norm_term(V delta) {
  if constexpr (P == kL2) return delta * delta;
  else return magnitude(delta);
}

template <int P, class T>
FASTROB_FN T norm_from(T top, T sum) {
  return P == kLinf ? top : P == kL2 ? root(sum) : sum;
}

// Blends `weight` of `gradient` into the mean gradient, and surveys the result. A gradient that is not `scaled`
// is the model's own, per unit of input.
template <int P, class T, class Team>
FASTROB_FN Survey<T> survey(Lane<T, Team>& lane, const T* gradient, bool scaled, T weight) {
  const auto found = lane.team.sum(
      [=](auto gradient, auto scale, auto delta, auto low, auto high, auto& slope) {
        const decltype(delta) zero{};
        auto fresh = scaled ? gradient : gradient * scale;
        fresh = magnitude(fresh) < huge<T>() ? fresh : zero;
        const auto change = high > low ? magnitude(fresh - slope) : zero;
        slope = weight < 1 ? slope + (fresh - slope) * weight : fresh;
        const auto size = high > low ? magnitude(slope) : zero;
        const auto room = slope > 0 ? delta - low : high - delta;
        const auto open = room > 0 ? size : zero;
        return totals(P == kL1 ? open : magnitude(delta), magnitude(delta), delta * delta, -slope * delta,
                      lesser(size * room, spread(delta, huge<T>())), P == kL2 ? open * open : open, size, change);
      },
      gradient, lane.launch.scale, lane.delta(), lane.low(), lane.high(), edit(lane.mine(lane.launch.slope)));
  Survey<T> out;
  out.norm = norm_from<P>(found.top, found.sum[P == kL2]);
  out.squares = found.sum[1];
  out.fall = found.sum[2];
  out.reserve = lesser(found.sum[3], huge<T>());
  out.steepness = P == kL1 ? found.top : P == kL2 ? root(found.sum[4]) : found.sum[4];
  out.mean_slope = found.sum[5] / lane.row.movable;
  out.linear = found.sum[6] < T(1e-4) * found.sum[5];
  return out;
}

// The next perturbation as a function of `push`, element by element, with its derivative.
template <int P, class T>
struct Path {
  T keep;    // L1 and L2: the share of the perturbation kept. L-infinity: the same, over the radius
  T stride;  // L1: the soft threshold. L-infinity: the step on the unit cube, per unit of gradient
  T soften;  // L-infinity: one over the gradient at which that step levels off

  template <class V>
  FASTROB_FN V operator()(T push, V base, V slope, V low, V high, V& speed) const {
    const V zero{};
    V free;
    if constexpr (P == kL2) {
      free = base * keep - slope * push;
      speed = -slope;
    } else if constexpr (P == kL1) {
      const V pushed = base * keep - slope * push;
      free = pushed - clip(pushed, zero - stride, zero + stride);
      speed = free != 0 ? -slope : zero;
    } else {
      speed = clip(base * keep - slope * stride / (1 + magnitude(slope) * soften), zero - 1, zero + 1);
      free = speed * push;
    }
    speed = (speed > 0 ? high - free : free - low) > 0 ? speed : zero;
    return clip(free, low, high);
  }
};

template <class T>
struct Reach {
  T push;
  T fall;
  T norm;
};

// Newton's method inside a bracket, for the push at which the linearised margin has fallen by `wanted`.
template <int P, class T, class Team>
FASTROB_FN Reach<T> find_push(Lane<T, Team>& lane, Path<P, T> path, T wanted, T tolerance, T push, T limit) {
  constexpr int kMostPasses = 40;  // enough to bisect to the last bit of a float
  T under = 0, over = limit;
  bool bracketed = false;
  for (int pass = 1;; ++pass) {
    const auto found = lane.team.sum(
        [=](auto base, auto slope, auto low, auto high) {
          decltype(base) speed;
          const auto next = path(push, base, slope, low, high, speed);
          return totals(magnitude(next), norm_term<P>(next), -slope * next, -slope * speed);
        },
        lane.base(), lane.slope(), lane.low(), lane.high());
    const T lack = wanted - found.sum[1], rate = found.sum[2];
    if (lack > 0) under = push;
    else over = push, bracketed = true;
    if (magnitude(lack) <= tolerance || over - under <= T(2e-7) * over || pass == kMostPasses)
      return {push, found.sum[1], norm_from<P>(found.top, found.sum[0])};
    const T newton = rate > 0 ? push + lack / rate : -1;
    if (newton > under && newton < over && (bracketed || P != kL1 || newton < 2 * push)) push = newton;
    else if (!bracketed) push = lesser(2 * push, limit);
    else if (P != kLinf && under == 0 && pass == 1) push = 0;
    else push = (under + over) / 2;
  }
}

// Moves the lane from a point with this `margin` towards the margin `aim`, and not beyond `ceiling` in norm.
// It takes at most `most_trust` of the box's remaining fall, but a `rate` of 1 or more solves the linearised
// problem exactly.
template <int P, class T, class Team>
FASTROB_FN void move(Lane<T, Team>& lane, const Survey<T>& here, T margin, T aim, T rate, T density, T ceiling,
                     T most_trust) {
  const Policy& policy = *lane.launch.policy;
  auto& row = lane.row;
  const bool exact = rate >= 1, at_origin = here.norm == 0;
  const T trust = exact ? T(kFullTrust) : clip(2 * rate, T(kLeastTrust), most_trust);
  const T asked = lesser(margin - aim, trust * here.reserve);
  const T needed = here.fall + asked;
  const T wanted = exact || here.fall <= 0 ? needed : greater(needed, (1 - kSpare) * here.fall);
  const T steepness = greater(here.steepness, here.mean_slope * T(1e-3));
  const T distance = magnitude(asked) / steepness;
  const T stride = rate * policy.stride * (at_origin ? T(policy.first_stride) : T(1));

  Path<P, T> path{};
  T guess, limit = huge<T>();
  if constexpr (P == kL2) {
    path.keep = exact ? 0 : 1 - rate;
    guess = greater(wanted - path.keep * here.fall, T(0)) / steepness / steepness;
  } else if constexpr (P == kL1) {
    const T element = at_origin ? lesser(distance, row.span) : here.squares / here.norm;
    // The optimum may gather the whole norm in one element. A threshold of 500 such elements leaves at most 0.1 %
    // to the start, and still resolves in a float.
    const T gathered = greater(element, lane.is(kUnbounded) ? here.norm : lesser(here.norm, row.span));
    path.stride = exact ? 500 * gathered : element * stride * (1 - density);
    path.keep = 1 - rate * density;
    guess = path.stride * (row.push > 0 && !at_origin ? row.push : 1 / steepness);
  } else {
    path.keep = exact || at_origin ? 0 : (1 + kDrift * rate) / here.norm;
    path.stride = (exact ? T(1e6) : stride * (1 + kSoften)) / here.mean_slope;
    path.soften = exact ? 0 : kSoften / here.mean_slope;
    guess = at_origin ? distance : here.norm;
    if (!exact && !at_origin) limit = 2 * here.norm;
  }
  const T tolerance = greater(row.clearance / 4, magnitude(wanted) * (exact ? T(1e-6) : rate * T(0.01)));
  const Reach<T> reach = find_push(lane, path, wanted, tolerance, lesser(guess, limit), limit);
  if constexpr (P == kL1) row.push = reach.push / path.stride;

  // The push sets the direction. Along that ray the move then sheds any fall to spare, within a trust region.
  const T spare = reach.fall > needed + tolerance && reach.fall > 0 ? greater(needed / reach.fall, T(0)) : 1;
  const T floor = exact ? 0 : here.norm * greater(T(policy.floor), T(0.98) - rate);
  const T norm = greater(lesser(reach.norm * spare, ceiling), floor);
  const T stretch = reach.norm > 0 ? norm / reach.norm : 1;
  row.aim = margin + here.fall - reach.fall * stretch;
  lane.mark(kExact, exact);

  // A descent's first move leaves a start, not a valley; and both fade as the steps get short.
  const T inertia = row.step > 1 && !exact ? policy.inertia * lesser(T(1), 3 * rate) : 0;
  const T jitter = exact ? 0 : policy.jitter * rate * rate * root(here.squares / row.movable);
  lane.go(
      [=](auto base, auto low, auto high, auto slope) {
        decltype(base) speed;
        return clip(path(reach.push, base, slope, low, high, speed) * stretch, low, high);
      },
      lane.slope(), inertia, jitter);
}

}  // namespace fastrob
