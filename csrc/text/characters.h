// Sets of code points, and the words that they define.
#pragma once

#include <stdint.h>

#include <string_view>
#include <utility>
#include <vector>

namespace conmt {

class CharacterSet {
 public:
  using Ranges = std::vector<std::pair<uint32_t, uint32_t>>;  // half-open

  explicit CharacterSet(const Ranges& ranges) : is_member(kCodePointCount) {
    for (const auto& [begin, end] : ranges) {
      for (uint32_t code = begin; code < end; ++code) is_member.at(code) = true;
    }
  }

  bool contains(char32_t code) const { return is_member[code]; }

  // The first index from `index` on whose character is not in the set.
  size_t find_run_end(std::u32string_view text, size_t index) const {
    while (index < text.size() && contains(text[index])) ++index;
    return index;
  }

 private:
  static constexpr size_t kCodePointCount = 0x110000;
  std::vector<bool> is_member;
};

using TextSpan = std::pair<size_t, size_t>;

// Chooses a word of at least `min_length` characters, with a probability proportional to its
// length. A word is one of `first` and then a run of `rest`. `draw_uniform` returns a number in
// [0, 1). Without such a word it is not called, and the span is empty.
template <class DrawUniform>
TextSpan choose_word(std::u32string_view text, const CharacterSet& first, const CharacterSet& rest,
                     size_t min_length, DrawUniform draw_uniform) {
  std::vector<TextSpan> words;
  size_t total_length = 0;
  for (size_t begin = 0, end; begin < text.size(); begin = end) {
    end = first.contains(text[begin]) ? rest.find_run_end(text, begin + 1) : begin + 1;
    if (end - begin < min_length || !first.contains(text[begin])) continue;
    words.emplace_back(begin, end);
    total_length += end - begin;
  }
  if (words.empty()) return {0, 0};
  size_t offset = draw_uniform() * total_length;
  for (const auto& [begin, end] : words) {
    if (offset < end - begin) return {begin, end};
    offset -= end - begin;
  }
  return words.back();
}

}  // namespace conmt
