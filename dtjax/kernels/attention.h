// Attention of new tokens to each other and to a cache, and its gradient. See `attention.py`.
//
// Queries are taken a panel at a time, one in each column. So the softmax needs no sums across a
// vector, and keys and values are read where they lie.
#pragma once

#include <climits>

#include "tile.h"

namespace dtjax {

constexpr int64_t kKeyBlock = 60;  // whose values and weights stay in the first-level cache
constexpr float kMasked = -1e30f;

// Returns e^x for x <= 0: a power of two, times a polynomial of the rest. Its error is below 3e-7.
inline Floats exponential(Floats x) {
  const Floats shifted = x * 1.44269504f + kRounder;
  const Floats power = shifted - kRounder;
  const Floats rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = rest * (1.0f / 720) + 1.0f / 120;
  series = (series * rest + 1.0f / 24) * rest + 1.0f / 6;
  series = ((series * rest + 0.5f) * rest + 1.0f) * rest + 1.0f;
  const Floats result = series * (Floats)(((Ints)shifted + 127) << 23);
  return (Floats)((Ints)result & ~(x < -60.0f));  // what is tiny would make later products slow
}

// A key, which the query of row r at position p sees if first_row <= r < end_row and
// seen_from <= p, unless a window hides it.
struct Key {
  int32_t slot;  // in the cache, or among the new tokens
  int32_t first_row, end_row, position, seen_from;
  bool is_new;
};

// The rows and positions that some queries span.
struct Range {
  int32_t lowest_row = INT32_MAX, highest_row = -1, earliest = INT32_MAX, latest = 0;
  bool has_padding = false;

  void add(int32_t row, int32_t position) {
    has_padding |= row < 0;
    if (row < 0) return;
    lowest_row = std::min(lowest_row, row);
    highest_row = std::max(highest_row, row);
    earliest = std::min(earliest, position);
    latest = std::max(latest, position);
  }

  bool any_may_see(const Key& key, int32_t window) const {
    return key.first_row <= highest_row && lowest_row < key.end_row && key.seen_from <= latest &&
           earliest - key.position < window;
  }

  bool all_see(const Key& key, int32_t window) const {
    return key.first_row <= lowest_row && highest_row < key.end_row && key.seen_from <= earliest &&
           latest - key.position < window && !has_padding;
  }
};

// One dimension of some vectors.
struct Dimension {
  const float* const* vectors;
  int64_t number;

  float operator[](int64_t vector) const { return vectors[vector][number]; }
};

using Floats4 = ffi::BufferR4<ffi::F32>;
using Floats5 = ffi::Buffer<ffi::F32, 5>;
using Labels = ffi::BufferR2<ffi::S32>;

struct Inputs {
  Floats4 queries;                       // tokens, kv, group, head
  ffi::BufferR3<ffi::F32> keys, values;  // tokens, kv, head
  Floats5 cached_keys, cached_values;    // layers, 1, kv, slots, head
  Labels places;                         // the row and the position of each token
  Labels new_labels, cache_labels;       // first_row, end_row and position of each key
  ffi::BufferR1<ffi::S32> layer_and_window;
};

class Attention {
 public:
  explicit Attention(const Inputs& inputs)
      : in(inputs),
        num_tokens(in.queries.dimensions()[0]),
        num_heads(in.queries.dimensions()[1]),
        group(in.queries.dimensions()[2]),
        head_dim(in.queries.dimensions()[3]),
        num_panels(divide_up(num_tokens * group, kPanel)),
        layer(in.layer_and_window.typed_data()[0]),
        window(in.layer_and_window.typed_data()[1]) {
    list_keys(in.cache_labels, false);
    list_keys(in.new_labels, true);
  }

  const Inputs& in;
  const int64_t num_tokens, num_heads, group, head_dim, num_panels;
  const int32_t layer, window;
  std::vector<Key> keys;  // those that any query may see, with the new ones last

 private:
  void list_keys(const Labels& labels, bool is_new) {
    const int32_t count = labels.dimensions()[1];
    const int32_t* first_row = labels.typed_data();
    const int32_t* end_row = first_row + count;
    const int32_t* position = end_row + count;
    for (int32_t slot = 0; slot < count; ++slot) {
      if (first_row[slot] >= end_row[slot] || position[slot] == INT32_MAX) continue;
      // The slot at a query's own position is not written yet, so the cache is seen one later.
      const int32_t seen_from = position[slot] + !is_new;
      keys.push_back({slot, first_row[slot], end_row[slot], position[slot], seen_from, is_new});
    }
  }
};

// One panel of one KV head's queries, with the keys that any of them sees. A thread reuses one.
class Panel {
 public:
  int64_t count = 0;  // of those keys; each has an entry in the next four
  std::vector<const Key*> seen;
  std::vector<const float*> keys, values;
  PanelRow* weights = nullptr;  // the softmax, but for its factor
  PanelRow scale;               // that factor, which is zero for a query that sees nothing

  // Finds the keys and their weights.
  void open(const Attention& attention, int64_t head, int64_t panel) {
    all = &attention;
    const int32_t* places = all->in.places.typed_data();
    range = Range();
    for (int column = 0; column < kPanel; ++column) {
      const int64_t query = panel * kPanel + column;
      const int64_t token = query / all->group;
      const bool exists = token < all->num_tokens;
      const int64_t number = (token * all->num_heads + head) * all->group + query % all->group;
      const int32_t row = exists ? places[token] : -1;
      const int32_t position = exists ? places[all->num_tokens + token] : 0;
      offsets[column] = exists ? number * all->head_dim : -1;
      rows[column / kLanes][column % kLanes] = row;
      positions[column / kLanes][column % kLanes] = position;
      range.add(row, position);
    }
    count = 0;
    scale = PanelRow();
    if (range.highest_row < 0) return;
    find_keys(head);
    weigh();
  }

  // Copies the panel's vectors out of an array that is shaped like the queries: a row a dimension.
  PanelRow* gather(const float* array, std::vector<PanelRow>& memory) const {
    PanelRow* gathered = aligned_rows(memory, all->head_dim);
    for (int column = 0; column < kPanel; ++column) {
      for (int64_t h = 0; h < all->head_dim; ++h) {
        gathered[h].values()[column] = offsets[column] < 0 ? 0 : array[offsets[column] + h];
      }
    }
    return gathered;
  }

  // Writes, for each key, the product of its one of `vectors` with each gathered vector.
  void dot(const std::vector<const float*>& vectors, const PanelRow* gathered, PanelRow* out) {
    const float* const* vector = vectors.data();
    multiply(
        0, count, all->head_dim, [=](int64_t t) { return vector[t]; },
        [=](int64_t h) { return gathered[h]; },
        [=](int64_t t, const PanelRow& sums) { out[t] = sums; });
  }

  // Writes scale Σ_t factors[t] vectors[t] for each query, into an array shaped like the queries.
  void mix(const std::vector<const float*>& vectors, const PanelRow* factors, float* array) {
    PanelRow* sums = aligned_rows(query_memory, all->head_dim);
    std::fill_n(sums, all->head_dim, PanelRow{});
    for (int64_t start = 0; start < count; start += kKeyBlock) {
      const float* const* vector = vectors.data() + start;
      multiply(
          0, all->head_dim, std::min(kKeyBlock, count - start),
          [=](int64_t h) { return Dimension{vector, h}; },
          [=](int64_t t) { return factors[start + t]; },
          [=](int64_t h, const PanelRow& more) { add_to(sums[h].values(), more); });
    }
    for (int column = 0; column < kPanel && offsets[column] >= 0; ++column) {
      for (int64_t h = 0; h < all->head_dim; ++h) {
        array[offsets[column] + h] = sums[h].values()[column] * scale.values()[column];
      }
    }
  }

  // Adds Σ_q scale[q] factors[t][q] array[q] to the row of each new key t in `sums`.
  void spread(const PanelRow* factors, const float* array, float* sums, int64_t width) {
    PanelRow* by_query = aligned_rows(query_memory, kPanel);
    for (int64_t start = 0; start < all->head_dim; start += kPanel) {
      std::fill_n(by_query, kPanel, PanelRow{});
      const int64_t length = std::min<int64_t>(kPanel, all->head_dim - start);
      for (int column = 0; column < kPanel && offsets[column] >= 0; ++column) {
        std::copy_n(array + offsets[column] + start, length, by_query[column].values());
        for (Floats& half : by_query[column].half) half *= scale.values()[column];
      }
      multiply(
          std::min(num_cached, count), count, kPanel,
          [=](int64_t t) { return factors[t].values(); }, [=](int64_t q) { return by_query[q]; },
          [&](int64_t t, const PanelRow& more) {
            add_to(sums + seen[t]->slot * width + start, more);
          });
    }
  }

 private:
  void find_keys(int64_t head) {
    const Inputs& in = all->in;
    const int64_t head_dim = all->head_dim, stride = all->num_heads * head_dim;
    const int64_t num_slots = in.cached_keys.dimensions()[3];
    const int64_t in_cache = (all->layer * all->num_heads + head) * num_slots * head_dim;
    const float* key_starts[] = {in.cached_keys.typed_data(), in.keys.typed_data()};
    const float* value_starts[] = {in.cached_values.typed_data(), in.values.typed_data()};
    seen.resize(all->keys.size());
    keys.resize(all->keys.size());
    values.resize(all->keys.size());
    const Range queries = range;
    const int32_t window = all->window;
    int64_t found = 0, cached = 0;
    for (const Key& key : all->keys) {
      if (!queries.any_may_see(key, window)) continue;
      const int64_t offset =
          key.is_new ? key.slot * stride + head * head_dim : in_cache + key.slot * head_dim;
      seen[found] = &key;
      keys[found] = key_starts[key.is_new] + offset;
      values[found++] = value_starts[key.is_new] + offset;
      cached += !key.is_new;
    }
    count = found;
    num_cached = cached;
  }

  void weigh() {
    PanelRow* scores = weights = aligned_rows(weight_memory, count);
    dot(keys, gather(all->in.queries.typed_data(), query_memory), scores);
    const Range queries = range;
    const int32_t window = all->window;
    const int64_t end = count;
    Floats low = Floats{} + kMasked / 2, high = low;  // the largest scores
    for (int64_t t = 0; t < end; ++t) {
      if (!queries.all_see(*seen[t], window)) mask(*seen[t], scores[t]);
      low = scores[t].half[0] > low ? scores[t].half[0] : low;
      high = scores[t].half[1] > high ? scores[t].half[1] : high;
    }
    Floats low_total = {}, high_total = {};
    for (int64_t t = 0; t < end; ++t) {
      low_total += scores[t].half[0] = exponential(scores[t].half[0] - low);
      high_total += scores[t].half[1] = exponential(scores[t].half[1] - high);
    }
    scale.half[0] = low_total == 0 ? low_total : 1 / low_total;
    scale.half[1] = high_total == 0 ? high_total : 1 / high_total;
  }

  void mask(const Key& key, PanelRow& scores) const {
    for (int half = 0; half < 2; ++half) {
      const Ints row = rows[half], position = positions[half];
      const Ints visible = (row >= key.first_row) & (row < key.end_row) &
                           (position >= key.seen_from) & (position - key.position < all->window);
      scores.half[half] = visible ? scores.half[half] : Floats{} + kMasked;
    }
  }

  const Attention* all = nullptr;
  int64_t offsets[kPanel];  // of each query in the array of queries; -1 past its end
  Ints rows[2], positions[2];
  Range range;
  int64_t num_cached = 0;  // of the keys, which come first
  std::vector<PanelRow> query_memory, weight_memory;
};

inline ffi::Error attend(ffi::ThreadPool& pool, const Inputs& inputs, float* outputs) {
  const Attention attention(inputs);
  parallel_for(pool, attention.num_heads * attention.num_panels, [&](int64_t task) {
    thread_local Panel panel;
    panel.open(attention, task / attention.num_panels, task % attention.num_panels);
    panel.mix(panel.values, panel.weights, outputs);
  });
  return ffi::Error::Success();
}

// Turns the gradient d of the softmax w into that of the scores, w (d - Σ w d), but for `scale`.
inline void through_softmax(const Panel& panel, PanelRow* gradient) {
  const PanelRow* weights = panel.weights;
  const int64_t count = panel.count;
  for (int half = 0; half < 2; ++half) {
    Floats mean = {};
    for (int64_t t = 0; t < count; ++t) mean += weights[t].half[half] * gradient[t].half[half];
    mean *= panel.scale.half[half];
    for (int64_t t = 0; t < count; ++t) {
      gradient[t].half[half] = weights[t].half[half] * (gradient[t].half[half] - mean);
    }
  }
}

// The gradients of the keys and values come in parts [kv, parts, tokens, padded head], which the
// caller adds up. A part has one writer, so the sums do not depend on the threads' timing.
inline ffi::Error attend_backward(ffi::ThreadPool& pool, const Inputs& inputs,
                                  const float* d_outputs, float* d_queries, const Floats4& d_keys,
                                  const Floats4& d_values) {
  const Attention attention(inputs);
  const int64_t num_parts = d_keys.dimensions()[1], width = d_keys.dimensions()[3];
  const int64_t part_size = attention.num_tokens * width;
  parallel_for(pool, attention.num_heads * num_parts, [&](int64_t task) {
    thread_local Panel panel;
    thread_local std::vector<PanelRow> output_memory, score_memory;
    float* key_sums = d_keys.typed_data() + task * part_size;
    float* value_sums = d_values.typed_data() + task * part_size;
    std::fill_n(key_sums, part_size, 0.0f);
    std::fill_n(value_sums, part_size, 0.0f);
    for (int64_t number = task % num_parts; number < attention.num_panels; number += num_parts) {
      panel.open(attention, task / num_parts, number);
      PanelRow* d_scores = aligned_rows(score_memory, panel.count);
      panel.dot(panel.values, panel.gather(d_outputs, output_memory), d_scores);
      through_softmax(panel, d_scores);
      panel.mix(panel.keys, d_scores, d_queries);
      panel.spread(d_scores, inputs.queries.typed_data(), key_sums, width);
      panel.spread(panel.weights, d_outputs, value_sums, width);
    }
  });
  return ffi::Error::Success();
}

}  // namespace dtjax
