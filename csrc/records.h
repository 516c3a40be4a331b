// The records that Python and the kernels share. Like every header that a GPU kernel includes, this one has
// no standard includes, so that NVRTC can compile it.
#pragma once

namespace fastrob {

using Size = long long;

enum Method : int { kL1, kL2, kLinf, kBisection };
enum Phase : int { kFresh, kRunning, kDone };
// A descent, by where it starts.
enum Kind : int {
  kFirst,    // at x
  kGiven,    // at the caller's point
  kRestart,  // at noise
  kRefine,   // at the incumbent
  kFinish,   // at the incumbent, with Newton steps to just past the boundary
  kKinds,
};
enum Mark : int {
  kNonfinite = 1,    // the model has returned NaN or infinity
  kNonlinear = 2,    // the margin has shown that it is not linear
  kExact = 4,        // the last move solved the linearised problem exactly
  kNoHistory = 8,    // the next gradient replaces the running mean
  kUnrefined = 16,   // the incumbent is new, or its last refinement still gained
  kGaining = 32,     // the last refinement still gained
  kBlended = 64,     // the gradient is that of the nearest margins, and not of one rival's
  kUnbounded = 128,  // some element has no bound
  kFlipped = 256,    // bisection: this trial has flipped
};

struct Descent {
  int steps;         // gradients at most
  float rate_first;  // the share by which a step shrinks the perturbation; it eases down to rate_last
  float rate_last;
  float momentum;  // of the running mean of the gradient
  float window;    // blends the margins this near the least, as a share of it; 0 keeps to one rival
  float growth;    // the steps grow with this power of the rounds spent
  float density;   // L1: the share of the first shrink that is L2's, which spreads the perturbation; none by halfway
};

// The constants of a search. fastrob/solver/policy.py describes them, and gives their values.
struct Policy {
  Descent descents[kKinds];
  int round;
  float worthwhile, noise, widest, slack, patience, hopeless, caution;
  float inertia, jitter, trust, floor, ceiling, stride, first_stride;
  float radius, tolerance;  // of bisection
};

// The scalar state of one row. Python sets the first group and zeroes the rest.
template <class T>
struct Row {
  int source;   // index of the input
  int kind;     // of the present descent
  int rival;    // the margin that it attacks; at first, -1 stands for the likeliest
  int turn;     // numbers the next restart, which picks its rival and its noise
  int budget;   // gradients; with 0 the row takes only its first descent
  T spread;     // the root-mean-square element of the incumbent, or at first of a start at noise
  T gap;        // the margin at x
  T clearance;  // a flip counts when the margin is below -clearance

  int phase;
  int marks;      // a set of Mark
  int step;       // gradients taken in this descent
  int gradients;  // gradients taken in all
  int round;
  int repeats;  // restarts in a row that have ended at the incumbent
  int checks;   // descents that have left the margin linear
  int incumbent_rival;
  T movable;   // number of elements with room to move
  T span;      // their typical room
  T best;      // norm of the best witness
  T estimate;  // the norm at which the incumbent expects the boundary
  T stretch;   // of this descent's steps and patience
  T before;    // the same when this descent began
  T incumbent_margin;
  T forecast;  // the norm at which the last point expected the boundary
  T aim;       // the margin that the last move predicted
  T miss;      // running mean of the margin less its prediction
  T push;      // the last root of the search inside a move, which starts the next
  T radius;    // bisection: the radius on trial and its bracket
  T below;
  T above;
};

// One launch. A slot is a row of the model's batch; a lane holds the state of one row under search.
// Perturbations are in units of `scale`. The kernel knows the model only by its margins, one for each rival: a
// point has flipped once any of them is negative, or with `needs_all`, once all are.
template <class T>
struct Launch {
  const T* x;        // (inputs, n)
  const T* lower;    // (1 or inputs, n)
  const T* upper;    // (1 or inputs, n)
  const T* scale;    // (n)
  const T* noise;    // (noise_size)
  const int* rivals;  // (inputs, rival_count)
  const Policy* policy;

  Row<T>* rows;               // (lanes)
  const unsigned char* mask;  // (lanes, n)
  T* low;                     // (lanes, n) the box of the perturbation; zero outside the mask
  T* high;
  T* delta;       // (lanes, n)
  T* base;        // (lanes, n) where the next move starts: delta, with inertia and jitter
  T* slope;       // (lanes, n) running mean of the margin's gradient
  T* incumbent;   // (lanes, n) the most promising perturbation so far, flipped or not
  T* incumbent_slope;  // (lanes, n)
  T* witness;     // (lanes, n) the nearest flipped input so far
  T* blend;       // (lanes, margin_count) weights on the margins: the gradient is that of their weighted sum

  int* active;        // (slots) the lane in each slot, or -1
  int* queued;        // (slots) the lane that takes over when it is done, or -1
  T* point;           // (slots, n) out: the model's next input. An idle slot keeps its last one
  Size* sources;      // (slots) out: the input that the point belongs to
  T* weights;         // (slots, margin_count) out: the blend for the next backward pass
  const T* margins;   // (slots, margin_count); null only seats the lanes, with no step
  const T* gradient;  // (slots, n)
  void* scratch;      // zeroed memory through which the blocks of one long row meet

  Size n, margin_count, inputs, lanes, slots;
  Size bound_stride, noise_size, rival_count, method, needs_all;
};

}  // namespace fastrob
