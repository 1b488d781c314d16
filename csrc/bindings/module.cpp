// The pybind11 module. It includes no torch header, so one build works with every version of torch.
#include <pybind11/pybind11.h>  // Python.h must precede the standard headers

#include "../cpu/runtime.h"
#include "align.h"
#include "decoding.h"
#include "layers.h"
#include "losses.h"
#include "text.h"
#include "updates.h"

using namespace conmt;

PYBIND11_MODULE(_native, module) {
  py::class_<LaunchSequence>(module, "LaunchSequence")
      .def(py::init<>())
      .def("run", &LaunchSequence::run, py::call_guard<py::gil_scoped_release>());
  Builds builds = {{module, "CpuKernels"}, {module, "CudaKernels"}};
  builds.cuda.def("get_unavailable_reason", [](const CudaKernels& build, int gpu) {
    return build.get_unavailable_reason(gpu);
  });
  bind_losses(builds);
  bind_update(builds);
  bind_layers(builds);
  bind_decoding(builds);
  bind_aligner(module);
  bind_text(module);

  constexpr auto kNotOwned = py::return_value_policy::reference;
  py::dict cpu_builds, cuda_builds;
  for (auto build = list_supported_builds(); *build; ++build) {
    cpu_builds[(*build)->name] = py::cast(*build, kNotOwned);
  }
#ifdef CONMT_HAS_GPU
  cuda_builds["gpu"] = py::cast(&gpu, kNotOwned);
#endif
#ifdef CONMT_HAS_EMULATOR
  cuda_builds["emulated"] = py::cast(&emulated, kNotOwned);
#endif
  module.attr("cpu_builds") = cpu_builds;
  module.attr("cuda_builds") = cuda_builds;

  module.def("use_thread_pool", use_thread_pool);
  module.attr("has_amx") = has_amx();
  module.attr("DTYPE_CODES") = get_dtype_codes();
  module.attr("UPDATE_CHUNK") = kUpdateChunk;
  module.attr("NORM_BLOCKS") = kNormBlocks;
  module.attr("ATTENTION_TILE") = kAttentionTile;
  module.attr("SOFTMAX_STAT_COUNT") = sizeof(SoftmaxStats) / sizeof(float);
}
