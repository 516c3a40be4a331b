// The default solver: each row walks through a table of stages, keeping its best witness and its lead, the
// point that promises the nearest boundary whether or not it has flipped.
#pragma once

#include "move.h"

namespace fastrob {

template <int P, class T, class Team>
struct Search {
  using Tuned = Tuning<P>;
  Lane<T, Team>& lane;

  // Estimates from here up stand for points whose linearised boundary is outside the box, ranked by margin.
  static FASTROB_FN T out_of_reach() { return root(huge<T>()); }
  static FASTROB_FN T last_resort() { return out_of_reach() * T(1e10); }

  FASTROB_FN const Stage& stage() const { return lane.launch.stages[lane.row.stage]; }
  FASTROB_FN bool has_lead() const { return lane.row.lead_estimate < huge<T>(); }
  FASTROB_FN bool lead_in_reach() const { return lane.row.lead_estimate < out_of_reach(); }
  // A margin can level off, so a lead that is still far from flipping must not hold the search back.
  FASTROB_FN bool lead_is_sound() const {
    return lead_in_reach() && lane.row.lead_margin <= kSound * lane.row.gap && !lane.is(kRescue);
  }
  // The norm to beat; huge if none is known.
  FASTROB_FN T bar() const { return lead_is_sound() ? lane.row.lead_estimate : lane.row.best; }

  FASTROB_FN void begin() { enter(0); }

  FASTROB_FN void step() {
    auto& row = lane.row;
    if (row.stage < 0 || row.stage >= lane.launch.stage_count) {
      row.phase = kDone;
      return;
    }
    ++row.step;
    const Margins<T> margins = lane.read_margins();
    const bool blank = lane.is(kBlank);
    lane.mark(kBlank, false);
    Survey<T> here{};
    if (margins.finite) {
      here = survey<P>(lane, lane.gradient(), false, blank ? T(1) : T(1 - stage().momentum));
      if (!blank && !here.straight) lane.mark(kBent);
      here.straight = !blank && !lane.is(kBent);
      record(margins, here);
    } else {
      lane.mark(kNonfinite);
    }

    T margin = margins.rival;
    if (margins.finite && goes_on(margins, here)) {
      if (!blank) row.miss += (margin - row.aim - row.miss) / 2;
      if (lane.launch.needs_all) {
        row.rival = margins.nearest;
        lane.blend_in_rival(kShift);
      } else if (stage().rank == kField) {
        row.rival = margins.nearest;
        margin = margins.decisive;
        const T window = kWindow * (greater(margin, T(0)) + kLeastWindow * row.gap) + row.clearance;
        lane.blend_nearest(margins.decisive, window);
      } else if (lane.is(kBent) && margins.decisive < lesser(T(0), margin - kTakeOver * here.drop)) {
        row.rival = margins.nearest;
        lane.blend_in_rival(1);
        return retreat();
      }
    } else {
      // A lead that could not be flipped no longer keeps other starts out.
      if (stage().gate == kUnbacked && !lane.is_flipped(margins))
        row.lead_estimate = greater(row.lead_estimate, lesser(row.best / (kStranded * T(1.05)), last_resort()));
      if (!enter(row.stage + 1)) return;
      here = survey<P>(lane, lane.mine(lane.launch.lead_slope), true, T(1));
      here.straight = false;
      margin = row.lead_margin;
    }
    if (here.mean_slope > 0) advance(here, margin);
    else retreat();
  }

  // The norm at which the boundary is expected, erring on the far side.
  FASTROB_FN T estimate(const Survey<T>& here, T margin) const {
    if (margin <= 0) return here.norm * greater(1 + kCredit * margin / greater(here.drop, -margin), T(1 - kMostCredit));
    if (margin >= here.reserve || here.drop <= 0)
      return out_of_reach() * clip(margin / lane.row.clearance, T(1), T(1e9));
    const T further = margin * greater(here.norm / here.drop, 1 / here.steepness);
    return lesser((here.norm + Tuned::kCaution * further) / root(1 - margin / here.reserve), out_of_reach());
  }

  // How far the margin still has to fall.
  FASTROB_FN T shortfall(const Margins<T>& margins) const {
    return (lane.is_flipped(margins) ? margins.decisive : margins.rival) + lane.row.clearance;
  }

  FASTROB_FN void record(const Margins<T>& margins, const Survey<T>& here) {
    auto& row = lane.row;
    const bool flipped = lane.is_flipped(margins);
    if (flipped && here.norm < row.best) lane.keep_witness(here.norm);
    const T promise = estimate(here, shortfall(margins));
    if (here.norm == 0 || promise >= row.lead_estimate) return;
    row.lead_estimate = promise;
    row.lead_margin = shortfall(margins) - row.clearance;
    row.lead_rival = flipped ? margins.nearest : row.rival;
    row.lead_spread = root(here.squares / row.movable);
    lane.copy(lane.delta(), lane.mine(lane.launch.lead));
    lane.copy(lane.slope(), lane.mine(lane.launch.lead_slope));
  }

  FASTROB_FN bool goes_on(const Margins<T>& margins, const Survey<T>& here) {
    auto& row = lane.row;
    const Stage& now = stage();
    const bool flipped = lane.is_flipped(margins);
    const T margin = shortfall(margins);
    if (row.step >= now.steps || !(here.mean_slope > 0 || flipped)) return false;
    if (now.gate == kUnbacked && flipped) return false;
    // On a linear margin an exact move ends at the optimum, or at the end of the box.
    if (here.straight) return !(lane.is(kExact) && (flipped || margin > here.reserve));
    if (now.slack <= 0) return true;
    if (row.step == 1) {
      if (now.start != kOrigin) return true;
      const T distance = margin / here.steepness;
      row.nearest = row.nearest > 0 ? lesser(row.nearest, distance) : distance;
      return distance <= kScreen * row.nearest;
    }
    const T hope = margin > 0 && here.drop > 0 ? here.norm * (1 + margin / here.drop) : estimate(here, margin);
    const T change = magnitude(hope - row.hope);
    row.hope = hope;
    if (row.step > 2 && margin > Tuned::kHopeless * here.reserve) return false;
    if (row.step > 2 && hope - now.patience * change > bar() * kWorthwhile) return false;
    return hope <= bar() * (1 + now.slack / (row.step - 1));
  }

  FASTROB_FN void advance(const Survey<T>& here, T margin) {
    const auto& row = lane.row;
    const Stage& now = stage();
    const float progress = now.steps > 2 ? float(row.step - 1) / float(now.steps - 2) : 0.f;
    const T rate = here.straight ? 1 : now.rate_first * power(now.rate_last / now.rate_first, progress);
    T beyond = here.straight ? 0 : now.pressure * clip(row.miss, T(0), greater(here.drop, T(0)) / 10);
    if (now.gate == kUnbacked) beyond += magnitude(margin) * T(row.step) / 3;
    const T ceiling = here.straight ? huge<T>() : bar() * Tuned::kCeiling;
    move<P>(lane, here, margin, -T(1.5) * row.clearance - beyond, rate, ceiling);
  }

  FASTROB_FN void retreat() {
    lane.mark(kBlank);
    lane.row.miss = 0;
    lane.go([](auto, auto, auto, auto delta) { return delta * T(kRetreat); }, lane.delta());
  }

  FASTROB_FN int rival_for(const Stage& next) const {
    const auto& launch = lane.launch;
    if (next.rank < 0 && lane.is_rival(lane.row.lead_rival)) return lane.row.lead_rival;
    return launch.rivals[lane.row.source * launch.rival_count + greater(next.rank, 0) % launch.rival_count];
  }

  FASTROB_FN bool takes(const Stage& next) const {
    const auto& row = lane.row;
    if (row.gradients >= next.deadline || !lane.is_rival(rival_for(next))) return false;
    if (next.start == kGiven && (!row.given || has_lead())) return false;
    // An exact move on a linear margin leaves nothing to refine.
    const bool settled = !lane.is(kBent) && row.best <= row.lead_estimate * kBacked;
    if (next.start == kLead && (!has_lead() || settled)) return false;
    if (next.gate == kUnsolved) return row.best > row.lead_estimate * kStranded || row.best == huge<T>();
    if (next.gate == kUnbacked) return lead_in_reach() && row.best > row.lead_estimate * kBacked;
    if (next.gate == kNonlinear) return lane.is(kBent);
    return next.gate != kRescued || lane.is(kRescue);
  }

  // Enters the first stage from `index` on that the row takes. Returns true if that resumes the lead, whose
  // gradient is known, so that a move can follow at once.
  FASTROB_FN bool enter(int index) {
    auto& row = lane.row;
    const auto& launch = lane.launch;
    const auto exists = [&] { return index < launch.stage_count && launch.stages[index].steps > 0; };
    while (exists() && !takes(launch.stages[index])) ++index;
    if (!exists()) {
      row.phase = kDone;
      return false;
    }
    row.stage = index;
    const Stage& next = stage();
    const bool resumes = next.start == kLead;
    row.step = resumes;
    row.miss = row.push = 0;
    row.rival = rival_for(next);
    if (next.gate == kUnsolved) lane.mark(kRescue);
    lane.mark(kExact, false);
    lane.mark(kBlank, !resumes);
    if (!resumes || !lane.launch.needs_all) lane.blend_in_rival(1);
    if (next.start == kNoise) {
      go_to_noise(next.noise);
    } else {
      const T share = next.start == kOrigin ? 0 : 1;
      lane.go([=](auto, auto low, auto high, auto start) { return clip(start * share, low, high); },
              next.start == kOrigin ? lane.x() : lane.mine(launch.lead));
    }
    return resumes;
  }

  FASTROB_FN void go_to_noise(T amount) {
    const auto& row = lane.row;
    const bool has_unit = row.lead_spread > 0 && (bar() < huge<T>() || !has_lead());
    const T size = amount * (has_unit ? lesser(row.lead_spread, row.span * Tuned::kMostSpread)
                                      : row.span * Tuned::kBlindSpread);
    lane.go(
        [=](auto, auto low, auto high, auto noise) {
          auto start = noise * size;
          // Noise that points into a near bound is turned round, except in L1, where a sparse start does better.
          if constexpr (P != kL1) start = (start > 0 ? 5 * high + low : -5 * low - high) > 0 ? start : -start;
          return clip(start, low, high);
        },
        lane.noise(row.stage));
  }
};

}  // namespace fastrob
