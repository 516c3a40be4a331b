// One lane's arrays, and the steps that both solvers share: the box, the margin, the hand-over to the model.
#pragma once

#include "team.h"

namespace fastrob {

template <class T>
struct Margins {
  T rival;     // the one whose gradient was taken
  T decisive;  // the least, or with `needs_all` the largest; negative means flipped
  int nearest;  // the rival of the decisive one
  bool finite;
};

template <class T, class Team>
struct Lane {
  Team& team;
  const Launch<T>& launch;
  Size slot;
  Size index;
  Row<T> row;

  template <class U> FASTROB_FN U* mine(U* array) const { return array + index * launch.n; }
  FASTROB_FN const T* x() const { return launch.x + row.source * launch.n; }
  FASTROB_FN const T* lower() const { return launch.lower + row.source * launch.bound_stride; }
  FASTROB_FN const T* upper() const { return launch.upper + row.source * launch.bound_stride; }
  FASTROB_FN const T* low() const { return mine(launch.low); }
  FASTROB_FN const T* high() const { return mine(launch.high); }
  FASTROB_FN const T* delta() const { return mine(launch.delta); }
  FASTROB_FN const T* slope() const { return mine(launch.slope); }
  FASTROB_FN const T* base() const { return mine(launch.base); }
  FASTROB_FN const T* incumbent() const { return mine(launch.incumbent); }
  FASTROB_FN T* point() const { return launch.point + slot * launch.n; }
  FASTROB_FN T* blend() const { return launch.blend + index * launch.margin_count; }
  FASTROB_FN const T* margins() const { return launch.margins + slot * launch.margin_count; }
  FASTROB_FN const T* gradient() const { return launch.gradient + slot * launch.n; }
  FASTROB_FN bool is_rival(int id) const { return id >= 0 && id < launch.margin_count; }
  FASTROB_FN bool is(Mark which) const { return row.marks & which; }
  FASTROB_FN void mark(Mark which, bool on = true) { row.marks = on ? row.marks | which : row.marks & ~which; }

  FASTROB_FN void copy(const T* from, T* to) {
    team.each([](auto value, auto& out) { out = value; }, from, write(to));
  }

  // Applies the mask and the bounds. An unbounded element gets the input's own size as its typical room.
  FASTROB_FN void open_box() {
    const auto found = team.sum(
        [](auto x, auto lower, auto upper, auto scale, auto mask, auto& low, auto& high, auto& delta,
           auto& base, auto& slope) {
          const decltype(x) zero{}, limit = spread(x, huge<T>());
          low = mask > 0 ? clip((lower - x) / scale, -limit, zero) : zero;
          high = mask > 0 ? clip((upper - x) / scale, zero, limit) : zero;
          delta = base = slope = zero;
          const auto room = high - low;
          return totals(room, room > 0 ? zero + 1 : zero, room < limit ? room : magnitude(x / scale));
        },
        x(), lower(), upper(), launch.scale, mine(launch.mask), write(mine(launch.low)),
        write(mine(launch.high)), write(mine(launch.delta)), write(mine(launch.base)), write(mine(launch.slope)));
    row.movable = found.sum[0];
    row.span = found.sum[1] > 0 ? found.sum[1] / found.sum[0] : 1;
    mark(kUnbounded, found.top >= huge<T>());
    row.best = row.estimate = huge<T>();
    row.phase = row.movable > 0 ? kRunning : kDone;
  }

  // Sets the perturbation to next(base, low, high, other) and hands the perturbed input to the model.
  template <class Next>
  FASTROB_FN void go(Next next, const T* other, T inertia = 0, T jitter = 0) {
    team.each(
        [=](auto& delta, auto& base, auto low, auto high, auto other, auto noise, auto x, auto lower, auto upper,
            auto scale, auto& point) {
          const auto moved = next(base, low, high, other);
          base = moved + (moved - delta) * inertia + noise * jitter;
          delta = moved;
          point = input_at(moved, x, lower, upper, scale);
        },
        edit(mine(launch.delta)), edit(mine(launch.base)), low(), high(), other, noise(-row.gradients), x(),
        lower(), upper(), launch.scale, write(point()));
  }

  template <class V>
  static FASTROB_FN V input_at(V delta, V x, V lower, V upper, V scale) {
    return delta != 0 ? clip(x + delta * scale, lower, upper) : x;
  }

  // Hands the present point to the model again, for a lane that has changed its slot.
  FASTROB_FN void stay() {
    team.each([](auto delta, auto x, auto lower, auto upper, auto scale,
                 auto& point) { point = input_at(delta, x, lower, upper, scale); },
              delta(), x(), lower(), upper(), launch.scale, write(point()));
  }

  // A window into the table of noise, which depends on the row's turn and on `draw` alone.
  FASTROB_FN const T* noise(int draw) const {
    const unsigned hash = (unsigned(row.turn) * 7919u + unsigned(draw)) * 2654435761u;
    const unsigned windows = unsigned((launch.noise_size - launch.n) / 4) + 1;
    return launch.noise + Size((hash >> 8) % windows) * 4;  // whole 16-byte vectors
  }

  FASTROB_FN void go_home() {
    go([](auto delta, auto, auto, auto) { return decltype(delta){}; }, x());
  }

  FASTROB_FN Margins<T> read_margins() {
    auto rivals = team.over(launch.margin_count);
    const T sign = launch.needs_all ? 1 : -1;
    const auto found = rivals.sum(
        [sign](auto margin) {
          // A margin that is infinitely far from deciding is no fault; NaN and the other infinity are.
          const auto height = greater(spread(margin, -huge<T>()), margin * sign);
          return totals(height, height * 0);
        },
        margins());
    const T decisive = sign * found.top;
    const T nearest = rivals.sum(
        [decisive](auto margin, auto id) {
          const decltype(id) zero{};
          return totals(margin == decisive ? id : zero, zero);
        },
        margins(), Index{}).top;
    const T rival = launch.needs_all || !is_rival(row.rival) ? decisive : margins()[row.rival];
    return {rival, decisive, int(nearest), found.sum[0] == 0};
  }

  FASTROB_FN bool is_flipped(const Margins<T>& margins) const {
    return margins.finite && margins.decisive < -row.clearance;
  }

  FASTROB_FN void keep_witness(T norm) {
    row.best = norm;
    copy(point(), mine(launch.witness));
  }

  // Moves `share` of the blend's weight onto `row.rival`. A rival of -1 gets none.
  FASTROB_FN void blend_in_rival(T share) {
    mark(kBlended, false);
    if (!team.owns_lists()) return;
    const T rival = T(row.rival);
    team.over(launch.margin_count).each(
        [=](auto& weight, auto id) {
          const auto kept = share < 1 ? weight * (1 - share) : decltype(id){};
          weight = id == rival ? kept + share : kept;
        },
        edit(blend()), Index{});
  }

  // Spreads the blend over the margins within `window` of the least, the nearer the more.
  FASTROB_FN void blend_nearest(T least, T window) {
    mark(kBlended);
    if (!team.owns_lists()) return;
    auto rivals = team.over(launch.margin_count);
    const auto weight = [=](auto margin) {
      const auto nearness = greater(1 + (least - margin) / window, decltype(margin){});
      return nearness * nearness * nearness;
    };
    const T total = rivals.sum([=](auto margin) { return totals(margin, weight(margin)); }, margins()).sum[0];
    rivals.each([=](auto margin, auto& out) { out = weight(margin) / total; }, margins(), write(blend()));
  }

  FASTROB_FN void emit_weights() {
    if (!team.owns_lists()) return;
    team.over(launch.margin_count).each([](auto weight, auto& out) { out = weight; }, static_cast<const T*>(blend()),
                                        write(launch.weights + slot * launch.margin_count));
  }
};

}  // namespace fastrob
