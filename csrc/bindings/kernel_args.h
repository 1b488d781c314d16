// Reads a kernel's arguments from a Python named tuple, field by field and by name. A tensor
// becomes its address: the caller checks shapes, dtypes and contiguity, and keeps it alive during
// the call.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "../cpu/kernels.h"
#include "../cuda/launch.h"

namespace conmt {

namespace py = pybind11;

// Maps torch dtypes to `Dtype`. extension.py fills it.
inline py::handle get_dtype_codes() {
  static const py::handle codes = py::dict().release();
  return codes;
}

template <class Args>
class KernelArgs;

template <class T>
T from_python(py::handle value) {
  if constexpr (std::is_pointer_v<T>) {
    static const py::handle data_ptr = PyUnicode_InternFromString("data_ptr");
    if (value.is_none()) return nullptr;
    return reinterpret_cast<T>(value.attr(data_ptr)().template cast<uintptr_t>());
  } else if constexpr (std::is_same_v<T, Dtype>) {
    return Dtype(get_dtype_codes()[value].template cast<int>());
  } else if constexpr (std::is_class_v<T>) {
    return KernelArgs<T>::read(value);
  } else {
    return value.template cast<T>();
  }
}

// The fields of the struct `Args`. Declare them once, in their order in Python.
template <class Args>
class KernelArgs {
 public:
  template <class T>
  KernelArgs& add_field(const char* name, T Args::* member) {
    const auto set = [member](Args& args, py::handle value) {
      args.*member = from_python<T>(value);
    };
    get_fields().push_back({name, set});
    return *this;
  }

  static Args read(py::handle primitive) {
    validate_field_names(py::type::handle_of(primitive));
    Args args = {};
    for (size_t index = 0; index < get_fields().size(); ++index) {
      get_fields()[index].set(args, PyTuple_GET_ITEM(primitive.ptr(), index));
    }
    return args;
  }

 private:
  struct Field {
    const char* name;
    std::function<void(Args&, py::handle)> set;
  };

  static std::vector<Field>& get_fields() {
    static std::vector<Field> declared;
    return declared;
  }

  // Runs once per Python class, so that a launch needs no attribute lookup.
  static void validate_field_names(py::handle type) {
    static py::handle checked;
    if (type.is(checked)) return;
    py::list names;
    for (const Field& field : get_fields()) names.append(field.name);
    if (!names.equal(py::list(type.attr("_fields")))) {
      throw py::type_error(
          py::str("the kernel's fields {} differ from those of {}; rebuild conmt-fast")
              .format(names, type));
    }
    checked = type.inc_ref();
  }
};

// `.FIELD(name)`, where `Args` names the struct.
#define FIELD(name) add_field(#name, &Args::name)

// CPU launches with parsed arguments, for replay.
struct LaunchSequence {
  std::vector<std::function<void()>> launches;

  void run() const {
    for (const auto& launch : launches) launch();
  }
};

// Each kernel is a method of a build, named like its primitive.
struct Builds {
  py::class_<CpuKernels> cpu;
  py::class_<CudaKernels> cuda;

  template <class Args>
  void bind(const char* name, CpuKernel<Args> CpuKernels::* kernel) {
    cpu.def(name, [kernel](const CpuKernels& build, py::tuple primitive) {
      const Args args = KernelArgs<Args>::read(primitive);
      const py::gil_scoped_release without_gil;
      (build.*kernel)(args);
    });
    // This overload appends the launch to `sequence` instead of running it.
    cpu.def(name, [kernel](const CpuKernels& build, py::tuple primitive, LaunchSequence& sequence) {
      sequence.launches.push_back(
          [run = build.*kernel, args = KernelArgs<Args>::read(primitive)] { run(args); });
    });
  }

  template <class Args>
  void bind(const char* name, CudaKernel<Args> CudaKernels::* kernel) {
    const auto launch = [kernel](const CudaKernels& build, py::tuple primitive, int device,
                                 uintptr_t stream) {
      (build.*kernel)(KernelArgs<Args>::read(primitive), Stream{device, stream});
    };
    cuda.def(name, launch, py::arg("primitive"), py::arg("device"), py::arg("stream"));
  }
};

}  // namespace conmt
