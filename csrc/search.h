// The default solver, which docs/solver.md derives. A row is a sequence of descents. It keeps its best witness, and
// its incumbent: the point that promises the nearest boundary, whether or not it has flipped.
#pragma once

#include "move.h"

namespace fastrob {

// A witness within this factor of the incumbent's estimate needs no finishing.
constexpr float kFinished = 1.001f;
// Two descents that end within this share of each other have found the same optimum.
constexpr float kSameOptimum = 0.02f;
// A margin can level off, so an incumbent bounds other descents only once it is within this share of flipping.
constexpr float kNearlyFlipped = 0.15f;
// A row with no witness may spend this many times its gradients.
constexpr float kPersistence = 2;
// A stranded row gives up a restart whose margin is this many times what the box can still supply.
constexpr float kStrandedHopeless = 1.5f;
// A late descent is at most this many times as long as an early one.
constexpr float kMostStretch = 6;
// Restarts from far away that a margin must stay linear through, and the rivals that other restarts take in turn.
constexpr int kLinearityChecks = 3, kRivalsInTurn = 16;
// Where every margin must fall, the share of the blend that moves to the largest at each step.
constexpr float kBlendShift = 0.3f;

template <int P, class T, class Team>
struct Search {
  Lane<T, Team>& lane;

  // Estimates from here up stand for points whose linearised boundary is outside the box, ranked by margin.
  static FASTROB_FN T out_of_reach() { return root(huge<T>()); }

  FASTROB_FN const Policy& policy() const { return *lane.launch.policy; }
  FASTROB_FN const Descent& descent() const { return policy().descents[lane.row.kind]; }
  FASTROB_FN bool solved() const { return lane.row.best < huge<T>(); }
  // The norm to beat; huge if none is known.
  FASTROB_FN T bound() const {
    const auto& row = lane.row;
    return row.estimate < out_of_reach() && row.incumbent_margin <= kNearlyFlipped * row.gap ? row.estimate : row.best;
  }
  // A whole round has come near no flip. Any that remain lie far out, where jumps between corners find them sooner.
  FASTROB_FN bool stranded() const { return bound() >= huge<T>() && lane.row.gradients > policy().round; }
  FASTROB_FN int steps() const { return int(descent().steps * clip(lane.row.stretch, T(1), T(kMostStretch))); }

  FASTROB_FN void begin() {
    auto& row = lane.row;
    if (!lane.is_rival(row.rival)) row.rival = ranked_rival(0);
    const auto size = [](auto delta) { return totals(magnitude(delta), delta); };
    const bool given = row.kind == kGiven && lane.team.sum(size, lane.incumbent()).top > 0;
    start(given ? kGiven : row.kind == kRestart ? kRestart : kFirst, row.spread);
  }

  FASTROB_FN void step() {
    auto& row = lane.row;
    if (row.kind < 0 || row.kind >= kKinds) return void(row.phase = kDone);
    ++row.step;
    const Margins<T> margins = lane.read_margins();
    const bool fresh = lane.is(kNoHistory);
    lane.mark(kNoHistory, false);
    Survey<T> here{};
    if (margins.finite) {
      here = survey<P>(lane, lane.gradient(), false, fresh ? T(1) : T(1 - descent().momentum));
      if (!fresh && !here.linear) lane.mark(kNonlinear);
      here.linear = !fresh && !lane.is(kNonlinear);
      record(margins, here);
    } else {
      lane.mark(kNonfinite);
    }

    T margin = row.incumbent_margin;
    if (margins.finite && goes_on(margins, here)) {
      margin = follow(margins, here);
      if (!fresh) row.miss += (margin - row.aim - row.miss) / 2;
    } else if (next()) {
      here = survey<P>(lane, lane.mine(lane.launch.incumbent_slope), true, T(1));
      here.linear = false;
    } else {
      return;
    }
    here.mean_slope > 0 ? advance(here, margin) : retreat();
  }

  // Notes what the descent that has just ended tells about the incumbent.
  FASTROB_FN void review() {
    auto& row = lane.row;
    if (row.kind == kRestart) {
      row.repeats = magnitude(row.forecast - row.before) < kSameOptimum * row.before ? row.repeats + 1 : 0;
    } else if (row.kind == kRefine) {
      lane.mark(kUnrefined, row.estimate < row.before * (1 - policy().worthwhile));
      lane.mark(kGaining, lane.is(kUnrefined) && row.before < out_of_reach());
    } else if (row.kind == kGiven && row.best <= row.estimate * kFinished) {
      lane.mark(kUnrefined, false);
    } else if (row.kind == kFinish) {  // An incumbent that has not kept its promise no longer keeps others out.
      row.estimate = greater(row.estimate, lesser(row.best, out_of_reach() * T(1e10)));
    }
  }

  // Chooses what follows a descent. It never looks ahead at the budget, so a larger one only adds descents at the
  // end. Returns true if it resumes the incumbent, whose gradient is known, so that a move can follow at once.
  FASTROB_FN bool next() {
    auto& row = lane.row;
    const Policy& rules = policy();
    review();
    const bool unfinished = row.kind != kFinish && row.estimate < out_of_reach() && row.best > row.estimate * kFinished;
    if (unfinished && lane.is(kNonlinear) && rules.descents[kFinish].steps > 0) return start(kFinish);
    if (row.budget <= 0) return stop();
    if (!lane.is(kNonlinear) && row.checks >= kLinearityChecks) {
      // A linear margin has one optimum for each rival, and the gradient at x tells how far it is at least.
      const int rank = ++row.checks - kLinearityChecks;
      if (rank < lane.launch.rival_count) return row.rival = ranked_rival(rank), start(kFirst);
      if (solved()) return stop();
    }

    const int refining = rules.descents[kRefine].steps, spent = int(row.gradients / (solved() ? 1 : kPersistence));
    const Size length = greater(rules.round, 1);
    row.round = greater(row.round, 0);
    if (lane.is(kGaining) && spent < (row.round + 1) * length - refining) return start(kRefine);
    while (row.round * length < row.budget) {
      const Size end = (row.round + 1) * length;
      const bool converged = solved() && row.repeats > lesser(int(lane.launch.rival_count), kRivalsInTurn);
      if (!converged && spent < end - refining && spent < row.budget) return restart();
      if (row.budget < end - refining / 2) break;
      ++row.round;
      row.repeats = 0;
      if (lane.is(kUnrefined) && lane.is(kNonlinear)) return start(kRefine);
    }
    return stop();
  }

  FASTROB_FN bool stop() { return lane.row.phase = kDone, false; }

  FASTROB_FN int ranked_rival(int rank) const {
    const auto& launch = lane.launch;
    const int* rivals = launch.rivals + lane.row.source * launch.rival_count;
    const int rival = rivals[unsigned(rank) % launch.rival_count];
    return lane.is_rival(rival) ? rival : lane.is_rival(rivals[0]) ? rivals[0] : 0;
  }

  // Restarts take the rivals in turn, but every third goes back to one of the three likeliest. Multiples of the
  // golden ratio spread their noise evenly, from quiet to loud.
  FASTROB_FN bool restart() {
    auto& row = lane.row;
    const unsigned turn = row.turn++;
    const T variety = T(turn % 1000 * 618 % 1000 + 150) / 1000;
    row.rival = ranked_rival(turn % 3 == 2 ? turn / 3 % 3 : (1 + turn - turn / 3) % kRivalsInTurn);
    if (bound() < huge<T>() && lane.is(kNonlinear)) return start(kRestart, variety * row.spread);
    // With nothing to go by, the unit is the box. An unbounded one may give no hint of the model's units.
    row.checks += !lane.is(kNonlinear) && row.estimate < huge<T>();
    return start(kRestart, -variety * power(4, solved() || !lane.is(kUnbounded) ? 0 : turn % 24 / 3));
  }

  // A negative `spread` is in units of the widest usual one.
  FASTROB_FN bool start(Kind kind, T spread = 0) {
    auto& row = lane.row;
    const bool resumes = kind == kRefine || kind == kFinish;
    row.kind = kind;
    row.step = resumes;
    // Later descents are longer and more patient, since the optima that quick ones miss show late.
    const float rounds = float(row.gradients) / float(greater(policy().round, 1));
    row.stretch = lesser(power(greater(1.f, rounds + 0.3f), descent().growth), kMostStretch);
    row.miss = row.push = 0;
    row.before = row.estimate;
    row.forecast = huge<T>();
    if (resumes) row.rival = row.incumbent_rival;
    lane.mark(kExact, false);
    lane.mark(kNoHistory, !resumes);
    if (!resumes || !lane.launch.needs_all) lane.blend_in_rival(1);
    if (kind == kRestart) {
      const T widest = row.span * policy().widest;
      go_to_noise(policy().noise * (spread < 0 ? -spread * widest : lesser(spread, widest)));
    } else {
      const T share = kind == kFirst ? 0 : 1;
      lane.go([=](auto, auto low, auto high, auto start) { return clip(start * share, low, high); },
              kind == kFirst ? lane.x() : lane.incumbent());
    }
    return resumes;
  }

  FASTROB_FN void go_to_noise(T size) {
    lane.go(
        [=](auto, auto low, auto high, auto noise) {
          auto start = noise * size;
          // Noise that points into a near bound is turned round, except in L1, where a sparse start does better.
          if constexpr (P != kL1) start = (start > 0 ? 5 * high + low : -5 * low - high) > 0 ? start : -start;
          return clip(start, low, high);
        },
        lane.noise(1));
  }

  // How far the margin still has to fall.
  FASTROB_FN T shortfall(const Margins<T>& margins) const {
    return (lane.is_flipped(margins) || lane.is(kBlended) ? margins.decisive : margins.rival) + lane.row.clearance;
  }

  // The norm at which the boundary is expected, erring on the far side: a flipped point is credited with half of its
  // linearised excess, up to 3 %, and any other is charged more than its linearised distance.
  FASTROB_FN T estimate(const Survey<T>& here, T margin) const {
    if (margin <= 0) return here.norm * greater(1 + margin / 2 / greater(here.fall, -margin), T(0.97));
    if (margin >= here.reserve || here.fall <= 0)
      return out_of_reach() * clip(margin / lane.row.clearance, T(1), T(1e9));
    const T further = margin * greater(here.norm / here.fall, 1 / here.steepness);
    return lesser((here.norm + policy().caution * further) / root(1 - margin / here.reserve), out_of_reach());
  }

  FASTROB_FN void record(const Margins<T>& margins, const Survey<T>& here) {
    auto& row = lane.row;
    const bool flipped = lane.is_flipped(margins);
    if (flipped && here.norm < row.best) lane.keep_witness(here.norm);
    const T promise = estimate(here, shortfall(margins));
    if (here.norm == 0 || promise >= row.estimate) return;
    if (row.kind != kFinish) lane.mark(kUnrefined);
    row.estimate = promise;
    row.incumbent_margin = shortfall(margins) - row.clearance;
    row.incumbent_rival = flipped || lane.is(kBlended) ? margins.nearest : row.rival;
    row.spread = root(here.squares / row.movable);
    lane.team.each([](auto delta, auto slope, auto& kept, auto& kept_slope) { kept = delta, kept_slope = slope; },
                   lane.delta(), lane.slope(), write(lane.mine(lane.launch.incumbent)),
                   write(lane.mine(lane.launch.incumbent_slope)));
  }

  FASTROB_FN bool goes_on(const Margins<T>& margins, const Survey<T>& here) {
    auto& row = lane.row;
    const bool flipped = lane.is_flipped(margins);
    const T margin = shortfall(margins), last = row.forecast;
    row.forecast = margin > 0 && here.fall > 0 ? here.norm * (1 + margin / here.fall) : estimate(here, margin);
    if (row.step >= steps() || !(here.mean_slope > 0 || flipped)) return false;
    // A given witness is only polished by a row that has no budget to look for others.
    if (row.kind == kFinish || (row.kind == kGiven && row.step == 1 && row.budget > 0)) return !flipped;
    // On a linear margin an exact move ends at the optimum, or at the end of the box.
    if (here.linear) return !(lane.is(kExact) && (flipped || margin > here.reserve));
    const bool screening = row.kind == kFirst && row.checks > kLinearityChecks;
    if (row.step == 1) return !screening || (margin < here.reserve && margin < row.best * here.steepness);
    if (row.kind != kRestart || row.budget <= 0) return true;
    // A restart is given up once it is too far behind, or has slowed too much to catch up.
    const T hope = row.forecast - policy().patience * row.stretch * magnitude(row.forecast - last);
    const T hopeless = stranded() ? kStrandedHopeless : policy().hopeless;
    if (row.step > 2 && (margin > hopeless * here.reserve || hope > bound() * T(0.99))) return false;
    return row.forecast <= bound() * (1 + policy().slack * row.stretch / (row.step - 1));
  }

  // Sets the blend for the next gradient, and returns the margin that the next move must close.
  FASTROB_FN T follow(const Margins<T>& margins, const Survey<T>& here) {
    auto& row = lane.row;
    if (lane.launch.needs_all) {
      row.rival = margins.nearest;
      lane.blend_in_rival(kBlendShift);
      return margins.decisive;
    }
    // Unless it is sent against one rival, a descent follows the nearest ones, and so meets those from far behind.
    const bool overtaken = margins.decisive < lesser(T(0), margins.rival - T(0.02) * here.fall);
    if (!lane.is(kNonlinear) || !(descent().window > 0 || overtaken || lane.is(kBlended))) return margins.rival;
    row.rival = margins.nearest;
    const T window = descent().window * (greater(margins.decisive, T(0)) + row.gap / 10);
    lane.blend_nearest(margins.decisive, window + row.clearance);
    return margins.decisive;
  }

  FASTROB_FN void advance(const Survey<T>& here, T margin) {
    const auto& row = lane.row;
    const Descent& now = descent();
    const float progress = steps() > 2 ? float(row.step - 1) / float(steps() - 2) : 0.f;
    const float eased = progress * progress * (3 - 2 * progress);
    const T rate = here.linear ? 1 : now.rate_first * power(now.rate_last / now.rate_first, eased);
    // Curvature makes a move fall short, so it aims past the boundary by what the last ones missed.
    T beyond = here.linear ? 0 : progress * clip(row.miss, T(0), greater(here.fall, T(0)) / 10);
    if (row.kind == kFinish) beyond = magnitude(margin) * T(row.step) / 3;
    const T density = here.linear ? 0 : now.density * greater(1 - 2 * progress, 0.f);
    const T ceiling = here.linear ? huge<T>() : bound() * policy().ceiling;
    const T trust = stranded() ? T(kFullTrust) : T(policy().trust);
    move<P>(lane, here, margin, -T(1.5) * row.clearance - beyond, rate, density, ceiling, trust);
  }

  // With no slope to go by, a flipped point draws back.
  FASTROB_FN void retreat() {
    lane.mark(kNoHistory);
    lane.row.miss = 0;
    lane.go([](auto, auto, auto, auto delta) { return delta * T(0.8); }, lane.delta());
  }
};

}  // namespace fastrob
