// The solver of Hsieh et al. (2021): fixed-radius L2 PGD on the label's logit, inside a search on the radius.
// The blend stays empty, which the goal reads as that logit alone.
// The first descent of the policy holds the steps of a trial, and their length as its rate.
#pragma once

#include "move.h"

namespace fastrob {

template <class T, class Team>
struct Bisection {
  Lane<T, Team>& lane;

  // The radius grows tenfold until it flips; a row is given up this far above the first radius.
  static constexpr float kMostGrowth = 1e3f;

  FASTROB_FN void begin() {
    lane.row.radius = lane.launch.policy->radius;
    lane.row.above = huge<T>();
    lane.row.rival = -1;
    lane.blend_in_rival(1);
    lane.go_home();
  }

  FASTROB_FN void step() {
    auto& row = lane.row;
    const Descent& trial = lane.launch.policy->descents[kFirst];
    const Margins<T> margins = lane.read_margins();
    const Survey<T> here = survey<kL2>(lane, lane.gradient(), false, T(1));
    if (!margins.finite) lane.mark(kNonfinite);
    if (lane.is_flipped(margins)) {
      lane.mark(kFlipped);
      if (here.norm < row.best) lane.keep_witness(here.norm);
    }
    if (++row.step < trial.steps) descend(trial.rate_first);
    else next_trial(*lane.launch.policy);
  }

  FASTROB_FN void descend(T length) {
    const auto found = lane.team.sum(
        [](auto slope, auto low, auto high) { return totals(slope, high > low ? slope * slope : decltype(slope){}); },
        lane.slope(), lane.low(), lane.high());
    const T stride = found.sum[0] > 0 ? length / root(found.sum[0]) : 0;
    const T squares = lane.team.sum(
        [stride](auto delta, auto slope, auto low, auto high) {
          const auto next = clip(delta - slope * stride, low, high);
          return totals(next, next * next);
        },
        lane.delta(), lane.slope(), lane.low(), lane.high()).sum[0];
    const T shrink = lesser(T(1), lane.row.radius / greater(root(squares), tiny<T>()));
    lane.go(
        [=](auto delta, auto low, auto high, auto slope) { return clip(delta - slope * stride, low, high) * shrink; },
        lane.slope());
  }

  FASTROB_FN void next_trial(const Policy& policy) {
    auto& row = lane.row;
    if (lane.is(kFlipped)) row.above = row.radius;
    else row.below = row.radius;
    const T middle = (row.below + row.above) / 2;
    const bool closed = row.above - row.below <= policy.tolerance || middle <= row.below || middle >= row.above;
    if (closed || row.below >= kMostGrowth * policy.radius) {
      row.phase = kDone;
      return;
    }
    row.radius = row.above == huge<T>() ? row.radius * 10 : row.below == 0 ? row.radius / 10 : middle;
    row.step = 0;
    lane.mark(kFlipped, false);
    lane.go_home();
  }
};

}  // namespace fastrob
