// The text of each piece of a vocabulary, in one buffer.
#pragma once

#include <stdint.h>

#include <string>
#include <string_view>
#include <vector>

namespace conmt {

class PieceTable {
 public:
  void append(std::u32string_view piece) {
    codes += piece;
    starts.push_back(codes.size());
  }

  std::u32string join(const int32_t* ids, size_t count) const {
    std::u32string text;
    text.reserve(8 * count);
    for (size_t index = 0; index < count; ++index) {
      const size_t start = starts.at(ids[index]);
      text.append(codes, start, starts.at(ids[index] + 1) - start);
    }
    return text;
  }

 private:
  std::u32string codes;
  std::vector<uint32_t> starts = {0};
};

}  // namespace conmt
