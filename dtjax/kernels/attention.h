// Attention of new tokens to each other and to a cache, and its gradient. See `attention.py`.
//
// Queries are taken a panel at a time, one in each column. So the softmax needs no sums across a
// vector, and keys and values are read where they lie.
#pragma once

#include <climits>
#include <limits>

#include "tile.h"

namespace dtjax {

constexpr int64_t kKeyBlock = 60;  // whose values and weights stay in the first-level cache
constexpr float kMasked = -1e30f;

// Returns e^x for x <= 0: a power of two, times a polynomial of the rest. Its error is below 3e-7.
inline Floats exponential(Floats x) {
  const float kRounder = 12582912.0f;  // 1.5 * 2^23; a sum with it has no fraction
  const Floats shifted = x * 1.44269504f + kRounder;
  const Floats power = shifted - kRounder;
  const Floats rest = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = rest * (1.0f / 720) + 1.0f / 120;
  for (float term : {1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * rest + term;
  const Floats result = series * (Floats)(((Ints)shifted + 127) << 23);
  return (Floats)((Ints)result & ~(x < -60.0f));  // what is tiny would make later products slow
}

// A key, which the query of row r at position p sees if first_row <= r < end_row and
// position <= p, unless a window hides it.
struct Key {
  int32_t slot;  // in the cache, or among the new tokens
  int32_t first_row, end_row, position;
  bool is_new;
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
      keys.push_back({slot, first_row[slot], end_row[slot], position[slot] + !is_new, is_new});
    }
  }
};

// One panel of one KV head's queries, with the keys that any of them sees. A thread reuses one.
class Panel {
 public:
  std::vector<const Key*> seen;
  std::vector<const float*> keys, values;
  int64_t num_cached = 0;       // of those keys
  PanelRow* weights = nullptr;  // for each of them, once `weigh` has been called

  void open(const Attention& attention, int64_t head, int64_t panel) {
    all = &attention;
    const int32_t* places = all->in.places.typed_data();
    int32_t lowest = INT32_MAX, highest = -1;
    for (int column = 0; column < kPanel; ++column) {
      const int64_t query = panel * kPanel + column;
      const int64_t token = query / all->group;
      const bool exists = token < all->num_tokens;
      const int64_t number = (token * all->num_heads + head) * all->group + query % all->group;
      offsets[column] = exists ? number * all->head_dim : -1;
      const int32_t row = exists ? places[token] : -1;
      rows[column / kLanes][column % kLanes] = row;
      positions[column / kLanes][column % kLanes] = exists ? places[all->num_tokens + token] : 0;
      if (row >= 0) lowest = std::min(lowest, row);
      highest = std::max(highest, row);
    }
    find_keys(head, lowest, highest);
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
  void dot(const std::vector<const float*>& vectors, const PanelRow* gathered, PanelRow* out) const {
    const float* const* vector = vectors.data();
    multiply(
        0, vectors.size(), all->head_dim, [=](int64_t t) { return vector[t]; },
        [=](int64_t h) { return gathered[h]; },
        [=](int64_t t, const PanelRow& sums) { out[t] = sums; });
  }

  // Fills in `weights`: the softmax of the scores. A query that sees nothing gets zeros.
  void weigh() {
    const int64_t count = seen.size();
    weights = aligned_rows(weight_memory, count);
    dot(keys, gather(all->in.queries.typed_data(), query_memory), weights);
    for (int half = 0; half < 2; ++half) {
      const Ints row = rows[half], position = positions[half];
      const Ints too_early = position - all->window;
      const Floats masked = Floats{} + kMasked;
      Floats largest = masked / 2;
      for (int64_t t = 0; t < count; ++t) {
        const Key& key = *seen[t];
        const Ints visible = (row >= key.first_row) & (row < key.end_row) &
                             (position >= key.position) & (too_early < key.position - !key.is_new);
        const Floats score = visible ? weights[t].half[half] : masked;
        weights[t].half[half] = score;
        largest = score > largest ? score : largest;
      }
      Floats total = {};
      for (int64_t t = 0; t < count; ++t) {
        weights[t].half[half] = exponential(weights[t].half[half] - largest);
        total += weights[t].half[half];
      }
      const Floats scale = total == 0 ? total : 1 / total;
      for (int64_t t = 0; t < count; ++t) weights[t].half[half] *= scale;
    }
  }

  // Writes each query's Σ_t factors[t] vectors[t] into an array that is shaped like the queries.
  void mix(const std::vector<const float*>& vectors, const PanelRow* factors, float* array) {
    const int64_t count = vectors.size();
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
        array[offsets[column] + h] = sums[h].values()[column];
      }
    }
  }

  // Adds Σ_q factors[t][q] array[q] to the row of each new key t in `sums`, whose rows are padded.
  void spread(const PanelRow* factors, const float* array, float* sums, int64_t width) {
    PanelRow* by_query = aligned_rows(query_memory, kPanel);
    for (int64_t start = 0; start < all->head_dim; start += kPanel) {
      std::fill_n(by_query, kPanel, PanelRow{});
      const int64_t length = std::min<int64_t>(kPanel, all->head_dim - start);
      for (int column = 0; column < kPanel && offsets[column] >= 0; ++column) {
        std::copy_n(array + offsets[column] + start, length, by_query[column].values());
      }
      multiply(
          num_cached, seen.size(), kPanel, [=](int64_t t) { return factors[t].values(); },
          [=](int64_t q) { return by_query[q]; },
          [&](int64_t t, const PanelRow& more) { add_to(sums + seen[t]->slot * width + start, more); });
    }
  }

 private:
  void find_keys(int64_t head, int32_t lowest_row, int32_t highest_row) {
    const Inputs& in = all->in;
    const int64_t first_slot = (all->layer * all->num_heads + head) * in.cached_keys.dimensions()[3];
    int32_t latest = 0, earliest = INT32_MAX;
    for (int column = 0; column < kPanel; ++column) {
      if (rows[column / kLanes][column % kLanes] < 0) continue;
      latest = std::max(latest, int32_t(positions[column / kLanes][column % kLanes]));
      earliest = std::min(earliest, int32_t(positions[column / kLanes][column % kLanes]));
    }
    seen.clear();
    keys.clear();
    values.clear();
    num_cached = 0;
    for (const Key& key : all->keys) {
      if (key.first_row > highest_row || key.end_row <= lowest_row) continue;
      if (key.position > latest || key.position <= earliest - all->window) continue;
      const int64_t number = key.is_new ? key.slot * all->num_heads + head : first_slot + key.slot;
      const int64_t offset = number * all->head_dim;
      seen.push_back(&key);
      keys.push_back((key.is_new ? in.keys.typed_data() : in.cached_keys.typed_data()) + offset);
      values.push_back((key.is_new ? in.values.typed_data() : in.cached_values.typed_data()) + offset);
      num_cached += !key.is_new;
    }
  }

  const Attention* all = nullptr;
  int64_t offsets[kPanel];  // of each query in the array of queries; -1 past its end
  Ints rows[2], positions[2];
  std::vector<PanelRow> query_memory, weight_memory;
};

inline ffi::Error attend(ffi::ThreadPool& pool, const Inputs& inputs, float* outputs) {
  const Attention attention(inputs);
  parallel_for(pool, attention.num_heads * attention.num_panels, [&](int64_t task) {
    thread_local Panel panel;
    panel.open(attention, task / attention.num_panels, task % attention.num_panels);
    panel.weigh();
    panel.mix(panel.values, panel.weights, outputs);
  });
  return ffi::Error::Success();
}

// Turns the gradient of the weights into that of the scores: w (d - Σ w d).
inline void through_softmax(const PanelRow* weights, PanelRow* gradient, int64_t count) {
  for (int half = 0; half < 2; ++half) {
    Floats mean = {};
    for (int64_t t = 0; t < count; ++t) mean += weights[t].half[half] * gradient[t].half[half];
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
      panel.weigh();
      PanelRow* d_scores = aligned_rows(score_memory, panel.seen.size());
      panel.dot(panel.values, panel.gather(d_outputs, output_memory), d_scores);
      through_softmax(panel.weights, d_scores, panel.seen.size());
      panel.mix(panel.keys, d_scores, d_queries);
      panel.spread(d_scores, inputs.queries.typed_data(), key_sums, width);
      panel.spread(panel.weights, d_outputs, value_sums, width);
    }
  });
  return ffi::Error::Success();
}

}  // namespace dtjax
