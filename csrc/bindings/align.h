// The word aligner.
#pragma once

#include "../align/align.h"
#include "kernel_args.h"

namespace conmt {

// The data pointer of a tensor, or null for None. It converts to any pointer type.
struct Address {
  void* data = nullptr;
  template <class T>
  operator T*() const {
    return static_cast<T*>(data);
  }
};

}  // namespace conmt

template <>
struct pybind11::detail::type_caster<conmt::Address> {
  PYBIND11_TYPE_CASTER(conmt::Address, const_name("torch.Tensor | None"));
  bool load(handle source, bool) {
    value.data = conmt::from_python<void*>(source);
    return true;
  }
};

namespace conmt {

inline void bind_aligner(py::module_& module) {
  using namespace py::literals;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::class_<CsrRows>(module, "CsrRows")
      .def(py::init<Address, Address, int64_t>(), "offsets"_a, "values"_a, "row_count"_a);
  py::class_<Bitext>(module, "Bitext")
      .def(py::init<CsrRows, CsrRows, CsrRows, int64_t>(), "given"_a, "emitted"_a, "occurrences"_a,
           "given_type_count"_a);
  py::class_<ExpectationArgs>(module, "ExpectationArgs")
      .def(py::init<Address, Address, Address, Address, float, float>(), "probabilities"_a,
           "counts"_a, "distances"_a, "links"_a, "tension"_a, "null_probability"_a);
  module.def("run_expectation_step", run_expectation_step, "bitext"_a, "cooccurrences"_a, "args"_a,
             WithoutGil());
  module.def(
      "list_cooccurrences",
      [](const Bitext& bitext, Address sizes, Address offsets, Address cooccurrences) {
        list_cooccurrences(bitext, sizes, offsets, cooccurrences);
      },
      "bitext"_a, "sizes"_a, "offsets"_a, "cooccurrences"_a, WithoutGil());
  module.def(
      "find_top_pivot_paraphrases",
      [](CsrRows first, Address first_weights, CsrRows second, Address second_weights,
         int64_t top_k, Address top_ids) {
        find_top_pivot_paraphrases(first, first_weights, second, second_weights, top_k, top_ids);
      },
      "first"_a, "first_weights"_a, "second"_a, "second_weights"_a, "top_k"_a, "top_ids"_a,
      WithoutGil());
}

}  // namespace conmt
