// The Python module. It takes raw addresses and links no part of torch; fastrob.kernels checks every tensor.
#include <pybind11/native_enum.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda_limits.h"
#include "launchers.h"

namespace py = pybind11;
using namespace fastrob;

namespace {

// The instruction sets that this processor runs, best first.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> found;
#ifdef FASTROB_X86
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    found.push_back("avx512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back("avx2");
#endif
  found.push_back("baseline");
  return found;
}

// Python fills a Launch by the names of its fields, each a size or an address.
py::dtype launch_dtype() {
#define FIELD(name) {#name, offsetof(Launch<float>, name)}
  constexpr std::pair<const char*, size_t> kFields[] = {
      FIELD(x), FIELD(lower), FIELD(upper), FIELD(scale), FIELD(noise), FIELD(rivals), FIELD(policy),
      FIELD(rows), FIELD(mask), FIELD(low), FIELD(high), FIELD(delta), FIELD(base), FIELD(slope), FIELD(incumbent),
      FIELD(incumbent_slope), FIELD(witness), FIELD(blend),
      FIELD(active), FIELD(queued), FIELD(point), FIELD(sources), FIELD(weights), FIELD(margins), FIELD(gradient),
      FIELD(scratch),
      FIELD(n), FIELD(margin_count), FIELD(inputs), FIELD(lanes), FIELD(slots), FIELD(bound_stride),
      FIELD(noise_size), FIELD(rival_count), FIELD(method), FIELD(needs_all)};
#undef FIELD
  static_assert(std::size(kFields) * sizeof(Size) == sizeof(Launch<float>), "a field of Launch is not listed");
  py::list names, formats, offsets;
  for (const auto& [name, offset] : kFields) {
    names.append(name);
    formats.append("i8");
    offsets.append(offset);
  }
  return py::dtype(names, formats, offsets, sizeof(Launch<float>));
}

template <class T>
Launch<T> launch_from(const py::array& record) {
  if (record.nbytes() != sizeof(Launch<T>)) throw std::invalid_argument("a launch is one record of LAUNCH");
  const Launch<T> launch = *static_cast<const Launch<T>*>(record.data());
  if (launch.method < kL1 || launch.method > kBisection) throw std::invalid_argument("unknown method");
  return launch;
}

template <class T>
void run_cpu(const py::array& record, [[maybe_unused]] const std::string& isa, int threads) {
  const Launch<T> launch = launch_from<T>(record);
  const py::gil_scoped_release unlocked;
#ifdef FASTROB_X86
  if (isa == "avx512") return avx512::launch_cpu(launch, threads);
  if (isa == "avx2") return avx2::launch_cpu(launch, threads);
#endif
  baseline::launch_cpu(launch, threads);
}

#ifdef FASTROB_CUDA
template <class T>
void run_cuda(const py::array& record, Grid grid, int device, Size stream) {
  const Launch<T> launch = launch_from<T>(record);
  const py::gil_scoped_release unlocked;
  if (const char* error = launch_cuda(launch, grid, device, reinterpret_cast<void*>(stream)))
    throw std::runtime_error(std::string("fastrob's CUDA kernel did not launch: ") + error);
}
#endif

template <class T>
py::dtype row_dtype() {
  PYBIND11_NUMPY_DTYPE(Row<T>, source, kind, rival, turn, budget, spread, gap, clearance, phase, marks, step,
                       gradients, round, repeats, checks, incumbent_rival, movable, span, best, estimate, stretch,
                       before, incumbent_margin, forecast, aim, miss, push, radius, below, above);
  return py::dtype::of<Row<T>>();
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  PYBIND11_NUMPY_DTYPE(Descent, steps, rate_first, rate_last, momentum, window, growth, density);
  PYBIND11_NUMPY_DTYPE(Policy, descents, round, worthwhile, noise, widest, slack, patience, hopeless, caution, inertia,
                       jitter, trust, floor, ceiling, stride, first_stride, radius, tolerance);
  py::native_enum<Method>(module, "Method", "enum.IntEnum")
      .value("L1", kL1).value("L2", kL2).value("LINF", kLinf).value("BISECTION", kBisection).finalize();
  py::native_enum<Kind>(module, "Kind", "enum.IntEnum")
      .value("FIRST", kFirst).value("GIVEN", kGiven).value("RESTART", kRestart).value("REFINE", kRefine)
      .value("FINISH", kFinish).finalize();
  py::native_enum<Phase>(module, "Phase", "enum.IntEnum")
      .value("FRESH", kFresh).value("RUNNING", kRunning).value("DONE", kDone).finalize();
  module.attr("NONFINITE") = int(kNonfinite);
  module.attr("LAUNCH") = launch_dtype();
  module.attr("POLICY") = py::dtype::of<Policy>();
  module.attr("ROW32") = row_dtype<float>();
  module.attr("ROW64") = row_dtype<double>();
  module.attr("WARP") = kWarp;
  module.attr("MOST_THREADS") = kMostThreads;
  module.attr("PACK_BYTES") = kPackBytes;
  module.attr("MAILBOX_BYTES") = sizeof(Mailbox);
  module.attr("RESIDENT_BLOCKS32") = kResidentBlocks<float>;
  module.attr("RESIDENT_BLOCKS64") = kResidentBlocks<double>;
  module.attr("BUILD") = FASTROB_BUILD;
  module.def("instruction_sets", instruction_sets);
  module.def("launch_cpu", [](const py::array& record, bool is_double, const std::string& isa, int threads) {
    is_double ? run_cpu<double>(record, isa, threads) : run_cpu<float>(record, isa, threads);
  });
#ifdef FASTROB_CUDA
  module.def("probe_cuda", probe_cuda, py::call_guard<py::gil_scoped_release>());
  module.def("launch_cuda", [](const py::array& record, bool is_double, std::array<int, 3> shape, int device,
                               Size stream) {
    const Grid grid{shape[0], shape[1], shape[2]};
    is_double ? run_cuda<double>(record, grid, device, stream) : run_cuda<float>(record, grid, device, stream);
  });
#endif
}
