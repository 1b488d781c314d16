// The per-character loops that dominate the time to perturb a batch.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "../text/case_marks.h"
#include "../text/piece_table.h"
#include "../text/word_cache.h"
#include "kernel_args.h"

namespace conmt {

// pybind11's own conversions go through a codec, which is slower and drops a leading U+FEFF.
inline std::u32string to_code_points(const py::str& text) {
  std::u32string codes(PyUnicode_GET_LENGTH(text.ptr()), 0);
  PyUnicode_AsUCS4(text.ptr(), reinterpret_cast<Py_UCS4*>(codes.data()), codes.size(), 0);
  return codes;
}

inline py::str to_python_string(const std::u32string& codes) {
  PyObject* text = PyUnicode_FromKindAndData(PyUnicode_4BYTE_KIND, codes.data(), codes.size());
  if (!text) throw py::error_already_set();
  return py::reinterpret_steal<py::str>(text);
}

inline void bind_text(py::module_& module) {
  py::class_<CharacterSet>(module, "CharacterSet")
      .def(py::init<CharacterSet::Ranges>())
      .def("find", [](const CharacterSet& set, py::str text, Py_ssize_t index) {
        for (; index < PyUnicode_GET_LENGTH(text.ptr()); ++index) {
          if (set.contains(PyUnicode_READ_CHAR(text.ptr(), index))) return index;
        }
        return Py_ssize_t(-1);
      });
  module.def("choose_word", [](py::str text, const CharacterSet& first, const CharacterSet& rest,
                               size_t min_length, py::object draw_uniform) {
    return choose_word(to_code_points(text), first, rest, min_length,
                       [&] { return draw_uniform().cast<double>(); });
  });

  py::class_<CaseMarks>(module, "CaseMarks")
      .def(py::init([](py::str lower, py::str upper, const CharacterSet& letters) {
             return CaseMarks(to_code_points(lower), to_code_points(upper), letters);
           }),
           py::arg("lower"), py::arg("upper"), py::arg("letters"))
      .def("add", [](const CaseMarks& marks,
                     py::str text) { return to_python_string(marks.add(to_code_points(text))); })
      .def("apply", [](const CaseMarks& marks, py::str marked) {
        return to_python_string(marks.apply(to_code_points(marked)));
      });

  using Int32Array = py::array_t<int32_t, py::array::c_style | py::array::forcecast>;
  py::class_<PieceTable>(module, "PieceTable")
      .def(py::init([](const std::vector<py::str>& pieces) {
        PieceTable table;
        for (const py::str& piece : pieces) table.append(to_code_points(piece));
        return table;
      }))
      .def("join", [](const PieceTable& table, Int32Array ids, const std::vector<int>& lengths) {
        py::list texts;
        py::ssize_t start = 0;
        for (const int length : lengths) {
          if (length < 0 || start + length > ids.size())
            throw py::index_error("lengths must be nonnegative and sum to at most len(ids)");
          texts.append(to_python_string(table.join(ids.data() + start, length)));
          start += length;
        }
        return texts;
      });

  const auto encode = [](WordCache& cache, const std::vector<py::str>& texts,
                         const std::vector<int32_t>& end_ids, py::object encode_words) {
    std::vector<std::u32string> codes;
    for (const py::str& text : texts) codes.push_back(to_code_points(text));
    const PackedIds packed = cache.encode(codes, end_ids, [&](const std::u32string& words) {
      return encode_words(to_python_string(words)).cast<std::vector<int32_t>>();
    });
    return py::make_tuple(py::array_t<int32_t>(packed.ids.size(), packed.ids.data()),
                          py::array_t<int32_t>(packed.lengths.size(), packed.lengths.data()));
  };
  py::class_<WordCache>(module, "WordCache")
      .def(py::init<std::vector<bool>, std::unordered_map<uint32_t, int32_t>, size_t>(),
           py::arg("is_word_start"), py::arg("suffix_ids"), py::arg("capacity"))
      .def("__len__", &WordCache::size)
      .def("clear", &WordCache::clear)
      .def("encode", encode, py::arg("texts"), py::arg("end_ids"), py::arg("encode_words"));
}

}  // namespace conmt
