// The records that Python and the kernels share. Like every header that a GPU kernel includes, this one has
// no standard includes, so that NVRTC can compile it.
#pragma once

namespace fastrob {

using Size = long long;

enum Method : int { kL1, kL2, kLinf, kBisection };
enum Start : int { kOrigin, kGiven, kLead, kNoise };
enum Gate : int { kAlways, kUnsolved, kUnbacked, kRescued, kNonlinear };
enum Phase : int { kFresh, kRunning, kDone };
enum Mark : int {
  kNonfinite = 1,  // the model has returned NaN or infinity
  kBent = 2,       // the margin has shown that it is not linear
  kExact = 4,      // the last move solved the linearised problem exactly
  kBlank = 8,      // the mean gradient is void, and the next gradient replaces it
  kRescue = 16,    // the row has taken a stage for unsolved rows
  kFlipped = 32,   // bisection: this trial has flipped
};
constexpr int kField = -2;  // as a stage's rank: play against all the classes near the top at once

// One leg of the search. Every row walks through the same table of stages, at its own pace.
struct Stage {
  int start;         // a Start
  int gate;          // a Gate: which rows take this stage
  int rank;          // the rival, as a place in the row's list of rivals; -1 keeps the lead's; or kField
  int steps;         // gradients at most
  int deadline;      // a row that has spent this many gradients skips the stage
  float rate_first;  // step length; it falls geometrically to rate_last
  float rate_last;
  float momentum;
  float noise;     // spread of a kNoise start, in root-mean-square elements of the lead
  float slack;     // give up above (1 + slack / steps taken) times the lead's estimate; 0 never does
  float patience;  // give up if this many more steps like the last would not beat the best
  float pressure;  // how far past the boundary to aim, in units of the recent miss
};

// The scalar state of one row. Python sets the first group and zeroes the rest.
template <class T>
struct Row {
  int source;    // index of the input
  int salt;      // picks this row's noise
  int given;     // 1 if `lead` holds a warm start
  int lead_rival;  // the lead's rival; before there is a lead, the rival to start with, or -1
  T lead_spread;   // its root-mean-square element; before there is a lead, the unit of noise, or 0
  T gap;         // the margin at x
  T clearance;   // a flip counts when the margin is below -clearance

  int phase;
  int stage;
  int step;       // gradients taken in this stage
  int gradients;  // gradients taken in all
  int rival;
  int marks;      // a set of Mark
  T movable;      // number of elements with room to move
  T span;         // their typical room
  T best;         // norm of the best witness
  T lead_estimate;
  T lead_margin;
  T aim;     // the margin that the last move predicted
  T miss;    // running mean of the margin less its prediction
  T hope;    // the norm at which the last point expected the boundary
  T nearest;  // the least linearised distance from x to any rival so far, or 0
  T push;    // the last root of the search inside a move, which starts the next
  T radius;  // bisection: the radius on trial and its bracket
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
  const Stage* stages;  // (stage_count) up to the first that has no steps

  Row<T>* rows;               // (lanes)
  const unsigned char* mask;  // (lanes, n)
  T* low;                     // (lanes, n) the box of the perturbation; zero outside the mask
  T* high;
  T* delta;       // (lanes, n)
  T* base;        // (lanes, n) where the next move starts: delta, with inertia and jitter
  T* slope;       // (lanes, n) running mean of the margin's gradient
  T* lead;        // (lanes, n) the most promising perturbation so far, flipped or not
  T* lead_slope;  // (lanes, n)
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
  Size bound_stride, noise_size, rival_count, stage_count, method, needs_all;
};

}  // namespace fastrob
