// The CPU executor: runs a list of launches with the GIL released. It holds no policy.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <utility>
#include <vector>

#include "executor/copy.h"
#include "executor/pool.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace bitlane {

// Never destroyed: its threads outlive every static. A forked child has none of them, and starts a new pool.
Pool* pool = new Pool;

// While Python exits, it unwinds a daemon thread that asks for the GIL, which would abort the process. Park it instead.
struct ReleasedGil {
  PyThreadState* state = PyEval_SaveThread();

  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      for (;;) pause();
    }
  }
};

class Executable {
 public:
  using Step = std::tuple<u64, i64, size_t>;      // entry point, tasks, first word of its arguments
  using Relocation = std::tuple<size_t, size_t>;  // a word, and which address of a run is added to it

  Executable(std::vector<Step> steps, std::vector<u64> words, std::vector<Relocation> relocations, int threads)
      : steps_(std::move(steps)), words_(std::move(words)), relocations_(std::move(relocations)), threads_(threads) {}

  void run(const std::vector<u64>& addresses, nb::handle /* stream */) const {
    std::vector<u64> relocated;
    if (!relocations_.empty()) relocated = words_;
    for (const auto& [word, address] : relocations_) relocated[word] += addresses.at(address);
    for (size_t next = 0; next < steps_.size();) {
      next = run_for_a_while(next, relocations_.empty() ? words_.data() : relocated.data());
      if (next < steps_.size() && PyErr_CheckSignals()) throw nb::python_error();
    }
  }

 private:
  static constexpr auto SIGNAL_INTERVAL = std::chrono::milliseconds(100);

  // Stops between kernels now and then, so that Ctrl-C is seen. Returns the first step that has not run.
  size_t run_for_a_while(size_t next, const u64* words) const {
    const ReleasedGil released;
    const auto pause = std::chrono::steady_clock::now() + SIGNAL_INTERVAL;
    do {
      const auto& [entry, tasks, first_word] = steps_[next++];
      const Launch launch{reinterpret_cast<Entry>(entry), tasks, words + first_word};
      if (tasks > 1 && threads_ > 1) {
        pool->run(launch, threads_);
      } else {
        for (i64 index = 0; index < tasks; ++index) launch.run(index);
      }
    } while (next < steps_.size() && std::chrono::steady_clock::now() < pause);
    return next;
  }

  std::vector<Step> steps_;
  std::vector<u64> words_;
  std::vector<Relocation> relocations_;
  int threads_;
};

// The kernel takes the moves, and may take their bytes and `streams` after them.
void run_copy(Copy& copy, u64 entry, i64 tasks, int threads, bool streams) {
  std::vector<u64> words = std::exchange(copy.moves.words, {});
  words.insert(words.end(), {u64(copy.moves.bytes), streams});
  Executable({{entry, tasks, 0}}, std::move(words), {}, threads).run({}, nb::none());
}

// The instruction sets that this processor runs, fastest first.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
#define HAS(feature) __builtin_cpu_supports(feature)
  const bool avx2 = HAS("avx2") && HAS("fma") && HAS("f16c") && HAS("bmi2");
  const bool avx512 = HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512vnni") &&
                      HAS("avx512vbmi") && HAS("avx512vbmi2") && HAS("gfni");
  if (avx2 && avx512) names.push_back("avx512");
  if (avx2) names.push_back("avx2");
#elif defined(__aarch64__) && defined(__APPLE__)
  names.push_back("neon");
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.push_back("neon");
#endif
  names.push_back("portable");
  return names;
}

// The address of an array's first element; NumPy's own ways to get it take a microsecond.
u64 address_of(nb::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES)) throw nb::python_error();
  const u64 address = reinterpret_cast<u64>(view.buf);
  PyBuffer_Release(&view);
  return address;
}

}  // namespace bitlane

NB_MODULE(_executor, module) {
  using namespace bitlane;
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  nb::set_leak_warnings(false);  // cached programs live until exit
  nb::class_<Executable>(module, "Executable")
      .def(nb::init<std::vector<Executable::Step>, std::vector<u64>, std::vector<Executable::Relocation>, int>())
      .def("run", &Executable::run, "addresses"_a, "stream"_a.none());
  nb::class_<Copy>(module, "Copy")
      .def_static("of", &Copy::of)
      .def("join", &Copy::join)
      .def("aim", &Copy::aim)
      .def("gpu_tables", &Copy::gpu_tables)
      .def("layout", &Copy::layout)
      .def("addresses", &Copy::addresses)
      .def("run", run_copy)
      .def_ro("source_type", &Copy::source_type)
      .def_ro("to_type", &Copy::to_type)
      .def("measure", [](const Copy& copy) { return std::tuple(copy.moves.bytes, copy.moves.runs, copy.converts); });
  module.def("instruction_sets", instruction_sets);
  module.def("address_of", address_of);
  module.attr("SCRATCH_BYTES") = SCRATCH_BYTES;
}
