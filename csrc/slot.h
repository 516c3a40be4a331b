// Everything that happens to one row of the model's batch between two gradients.
#pragma once

#include "bisection.h"
#include "search.h"

namespace fastrob {

template <int M, class T, class Team> struct SolverFor { using Type = Search<M, T, Team>; };
template <class T, class Team> struct SolverFor<kBisection, T, Team> { using Type = Bisection<T, Team>; };

// Steps the slot's lane. When that lane is done, the queued one takes the slot in the same launch.
template <int M, class T, class Team>
FASTROB_FN void run_slot(Team& team, const Launch<T>& launch, Size slot) {
  int index = launch.active[slot], queued = launch.queued[slot];
  bool has_gradient = launch.margins != nullptr;
  while (index >= 0 && index < launch.lanes) {
    Lane<T, Team> lane{team, launch, slot, index, launch.rows[index]};
    typename SolverFor<M, T, Team>::Type solver{lane};
    auto& row = lane.row;
    if (row.source < 0 || row.source >= launch.inputs) row.phase = kDone;

    if (row.phase == kFresh) {
      lane.open_box();
      if (row.phase == kRunning) solver.begin();
    } else if (row.phase == kRunning && has_gradient) {
      ++row.gradients;
      solver.step();
    } else if (row.phase == kRunning) {
      lane.stay();
    }

    const bool running = row.phase == kRunning;
    if (running) lane.emit_weights();
    const int seated = running ? index : queued, waiting = running ? queued : -1;
    team.commit([&] {
      launch.rows[index] = row;
      launch.active[slot] = seated;
      launch.queued[slot] = waiting;
      if (running) launch.sources[slot] = row.source;
    });
    if (running) return;
    index = seated;
    queued = waiting;
    has_gradient = false;
  }
}

}  // namespace fastrob
