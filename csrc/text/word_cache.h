// Caches the ids of words, for a tokenizer that encodes each word independently.
#pragma once

#include <stdint.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace conmt {

struct PackedIds {
  std::vector<int32_t> ids, lengths;
};

class WordCache {
 public:
  // `is_word_start` tells by id whether a piece starts a word. `suffix_ids` holds the characters
  // that never merge with the one before. One that ends a word is split off, so that the word has
  // one entry with and without a case mark.
  WordCache(std::vector<bool> is_word_start, std::unordered_map<uint32_t, int32_t> suffix_ids,
            size_t capacity)
      : is_word_start(std::move(is_word_start)),
        suffix_ids(std::move(suffix_ids)),
        capacity(capacity) {}

  size_t size() const { return entry_count; }

  void clear() {
    std::fill(table.begin(), table.end(), Entry{});
    cached_ids.clear();
    entry_count = 0;
  }

  // Calls `encode_words` at most once, with the words that are not cached, each after a space.
  // Appends `end_ids` to each text.
  template <class EncodeWords>
  PackedIds encode(const std::vector<std::u32string>& texts, const std::vector<int32_t>& end_ids,
                   EncodeWords encode_words) {
    std::vector<Word> words;
    std::vector<size_t> word_ends;
    for (const std::u32string& text : texts) {
      split_words(text, words);
      word_ends.push_back(words.size());
    }
    reserve(words.size());
    try {
      find_entries(words, encode_words);
    } catch (...) {
      clear();  // the new entries have no ids
      throw;
    }

    PackedIds packed;
    size_t index = 0;
    for (const size_t end : word_ends) {
      const size_t start = packed.ids.size();
      for (; index < end; ++index) {
        const Word& word = words[index];
        const int32_t* ids = cached_ids.data() + word.entry->first_id;
        packed.ids.insert(packed.ids.end(), ids, ids + word.entry->id_count);
        if (word.suffix_id >= 0) packed.ids.push_back(word.suffix_id);
      }
      packed.ids.insert(packed.ids.end(), end_ids.begin(), end_ids.end());
      packed.lengths.push_back(packed.ids.size() - start);
    }
    return packed;
  }

 private:
  // A word is identified by its 64-bit hash. That keeps the table flat, so that lookups can be
  // prefetched; they are bound by memory latency.
  struct Entry {
    uint64_t hash = 0;  // 0: unused
    uint32_t first_id = 0, id_count = 0;
  };

  struct Word {
    std::u32string_view text;
    uint64_t hash;
    int32_t suffix_id;  // -1 for none
    Entry* entry;
  };

  void split_words(std::u32string_view text, std::vector<Word>& words) const {
    for (size_t begin = 0, end; begin < text.size(); begin = end + 1) {
      end = std::min(text.find(' ', begin), text.size());
      if (end == begin) continue;
      const auto suffix = end - begin > 1 ? suffix_ids.find(text[end - 1]) : suffix_ids.end();
      const bool has_suffix = suffix != suffix_ids.end();
      const std::u32string_view word = text.substr(begin, end - begin - has_suffix);
      const uint64_t hash = std::hash<std::u32string_view>()(word) | uint64_t(1) << 63;
      words.push_back({word, hash, has_suffix ? suffix->second : -1, nullptr});
    }
  }

  // Reserves space for `word_count` new entries in a table that is at most half full.
  void reserve(size_t word_count) {
    if (entry_count + word_count <= capacity && !table.empty()) return;
    size_t size = 2;
    while (size < 2 * std::max(capacity, word_count)) size *= 2;
    table.resize(size);
    clear();
  }

  template <class EncodeWords>
  void find_entries(std::vector<Word>& words, EncodeWords encode_words) {
    constexpr size_t kPrefetchDistance = 16;
    const size_t mask = table.size() - 1;
    std::vector<Entry*> new_entries;
    std::u32string new_words;
    for (size_t index = 0; index < words.size(); ++index) {
      if (index + kPrefetchDistance < words.size())
        __builtin_prefetch(&table[words[index + kPrefetchDistance].hash & mask]);
      Word& word = words[index];
      size_t slot = word.hash & mask;
      while (table[slot].hash != 0 && table[slot].hash != word.hash) slot = (slot + 1) & mask;
      word.entry = &table[slot];
      __builtin_prefetch(cached_ids.data() + word.entry->first_id);
      if (word.entry->hash != 0) continue;
      word.entry->hash = word.hash;
      new_entries.push_back(word.entry);
      (new_words += ' ') += word.text;
    }
    if (new_entries.empty()) return;

    entry_count += new_entries.size();
    size_t word_count = 0;
    for (const int32_t id : encode_words(new_words)) {
      if (is_word_start.at(id)) new_entries.at(word_count++)->first_id = cached_ids.size();
      ++new_entries.at(word_count - 1)->id_count;
      cached_ids.push_back(id);
    }
  }

  const std::vector<bool> is_word_start;
  const std::unordered_map<uint32_t, int32_t> suffix_ids;
  const size_t capacity;  // words
  std::vector<Entry> table;
  std::vector<int32_t> cached_ids;
  size_t entry_count = 0;
};

}  // namespace conmt
