// Adds and applies the case marks that conmt_fast/data/case_marks.py defines.
#pragma once

#include <string>
#include <string_view>

#include "characters.h"

namespace conmt {

class CaseMarks {
 public:
  static constexpr char32_t kCapital = 1, kCapitals = 2, kLowerStart = 3;

  // `lower` and `upper` are the letters that take marks, in both cases.
  CaseMarks(std::u32string_view lower, std::u32string_view upper, CharacterSet letters)
      : letters(std::move(letters)) {
    for (size_t index = 0; index < lower.size(); ++index) {
      set_entry(to_upper, lower[index], upper[index]);
      set_entry(to_lower, upper[index], lower[index]);
    }
  }

  std::u32string add(std::u32string_view text) const {
    std::u32string marked;
    marked.reserve(2 * text.size());
    for (size_t index = 0; index < text.size();) {
      const bool has_space = text[index] == ' ';
      const size_t begin = index + has_space;
      size_t end = begin;
      while (end < text.size() && get_entry(to_lower, text[end])) ++end;
      if (end == begin) {
        marked += text[index++];
        continue;
      }
      // Two or more capitals that end a word take one kCapitals; others take a kCapital each.
      const bool is_upper_word =
          end - begin > 1 && (end == text.size() || !letters.contains(text[end]));
      if (is_upper_word || index > 0) marked += is_upper_word ? kCapitals : kCapital;
      if (has_space || (is_upper_word && index == 0)) marked += ' ';
      for (index = begin; index < end; ++index) {
        if (index > begin && !is_upper_word) marked += kCapital;
        marked += to_lower[text[index]];
      }
    }
    if (!text.empty() && get_entry(to_upper, text[0])) {
      marked.insert(letters.find_run_end(marked, 0), 1, kLowerStart);
    }
    return marked;
  }

  std::u32string apply(std::u32string_view marked) const {
    std::u32string text;
    text.reserve(marked.size());
    const size_t first_end = letters.find_run_end(marked, 0);
    const bool is_lower_start = first_end < marked.size() && marked[first_end] == kLowerStart;
    size_t upper_end = !is_lower_start;  // the letters before this index become capitals
    for (size_t index = 0; index < marked.size(); ++index) {
      const char32_t code = marked[index];
      if (code == kCapital || code == kCapitals) {
        const size_t begin = index + 1 + (marked.substr(index + 1, 1) == U" ");
        upper_end = code == kCapital ? begin + 1 : letters.find_run_end(marked, begin);
      } else if (code != kLowerStart && !(code == ' ' && text.empty())) {
        const bool is_upper =
            index < upper_end && letters.contains(code) && get_entry(to_upper, code);
        text += is_upper ? to_upper[code] : code;
      }
    }
    return text;
  }

 private:
  static char32_t get_entry(const std::u32string& table, char32_t code) {
    return code < table.size() ? table[code] : 0;
  }

  static void set_entry(std::u32string& table, char32_t code, char32_t value) {
    if (code >= table.size()) table.resize(code + 1);
    table[code] = value;
  }

  const CharacterSet letters;
  std::u32string to_upper, to_lower;  // by code point; 0 for one that takes no mark
};

}  // namespace conmt
