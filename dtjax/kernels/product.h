// Products of activations with frozen weights, which `product.py` has laid out as panels.
//
// A row of zeros gives zeros at no cost, so callers may pad their batches with such rows.
#pragma once

#include "rounding.h"
#include "tile.h"

namespace dtjax {

constexpr int64_t kMostDepth = 640;    // terms that are summed before the output is touched
constexpr int64_t kBlockColumns = 64;  // so many terms of these stay in the second-level cache
constexpr int64_t kBlockPanels = kBlockColumns / kPanel;
constexpr int64_t kFewRows = 96;  // up to here, weights are widened in registers
constexpr int64_t kFewestRoundedRows = 24;  // fewer do not repay the rounding of the weights
constexpr int64_t kPrefetchBytes = 2048;
constexpr int64_t kLineFloats = 16;  // in a cache line

// y = x W.T or, with `is_transposed`, y = x W. Row k of panel p has W[p * kPanel + column, k].
template <class Stored>
struct Product {
  const float* x;
  int64_t x_width;
  const Stored* weights;
  int64_t num_inputs;  // of W
  float* y;
  int64_t y_width;
  bool is_transposed;
  bool may_round;  // to 16-bit integers
  std::vector<int64_t> rows;  // of x, but for those that are zero
  int64_t depth = 0;          // the terms in a pass: an even share of all, in whole panels
  int32_t* x_pairs = nullptr;  // rounded: passes, rows, depth / 2
  std::vector<float> x_steps;  // passes, rows

  void run(ffi::ThreadPool& pool, int64_t num_rows) {
    depth = divide_up(x_width, divide_up(x_width, kMostDepth) * kPanel) * kPanel;
    for (int64_t row = 0; row < num_rows; ++row) {
      const float* values = x + row * x_width;
      if (std::any_of(values, values + x_width, [](float value) { return value != 0; })) {
        rows.push_back(row);
      } else {
        std::fill_n(y + row * y_width, y_width, 0.0f);
      }
    }
    // Rows are split only as far as the threads need it, since each part reads the weights again.
    const int64_t count = rows.size();
    const int64_t num_panels = y_width / kPanel;
    const bool rounds = may_round && count >= kFewestRoundedRows;
    if (rounds) round_inputs(pool);
    const bool are_few = count <= kFewRows && !is_transposed && !rounds;
    const int64_t task_panels = are_few ? 2 : kBlockPanels;
    const int64_t num_blocks = divide_up(num_panels, task_panels);
    const int64_t wanted_parts = divide_up(4 * pool.num_threads(), num_blocks);
    const int64_t num_parts = std::min(wanted_parts, divide_up(count, kFewRows));
    parallel_for(pool, num_blocks * num_parts, [&](int64_t task) {
      const int64_t first_panel = task / num_parts * task_panels;
      const int64_t end_panel = std::min(first_panel + task_panels, num_panels);
      const int64_t first = task % num_parts * count / num_parts;
      const int64_t end = (task % num_parts + 1) * count / num_parts;
      if (are_few) {
        stream_weights(first_panel, end_panel);
      } else if (rounds) {
        reuse_rounded_weights(first, end, first_panel, end_panel);
      } else {
        reuse_weights(first, end, first_panel, end_panel);
      }
    });
  }

  // With few rows, reading the weights from memory takes much of the time.
  void stream_weights(int64_t first_panel, int64_t end_panel) const {
    for (int64_t panel = first_panel; panel < end_panel; ++panel) {
      for (int64_t start = 0; start < x_width; start += depth) {
        const Stored* stored = weights + panel * num_inputs + start;
        add_terms(0, rows.size(), panel, start, [=](int64_t k) {
          __builtin_prefetch(reinterpret_cast<const char*>(stored + k) + kPrefetchBytes);
          return widen(stored[k]);
        });
      }
    }
  }

  // With many, a block of weights is widened once, and each tile of rows meets all its panels.
  void reuse_weights(int64_t first, int64_t end, int64_t first_panel, int64_t end_panel) const {
    thread_local std::vector<PanelRow> memory;
    PanelRow* block = aligned_rows(memory, kBlockPanels * depth);
    for (int64_t start = 0; start < x_width; start += depth) {
      for (int64_t panel = first_panel; panel < end_panel; ++panel) {
        unpack(panel, start, block + (panel - first_panel) * depth);
      }
      for (int64_t row = first; row < end; row += kTileRows) {
        for (int64_t panel = first_panel; panel < end_panel; ++panel) {
          const PanelRow* wide = block + (panel - first_panel) * depth;
          const int64_t tile_end = std::min(row + kTileRows, end);
          prefetch(tile_end, std::min(tile_end + kTileRows, end), panel, start);
          add_terms(row, tile_end, panel, start, [=](int64_t k) { return wide[k]; });
        }
      }
    }
  }

  void round_inputs(ffi::ThreadPool& pool) {
    thread_local std::vector<int32_t> memory;
    const int64_t count = rows.size(), num_passes = divide_up(x_width, depth);
    memory.resize(std::max<size_t>(memory.size(), num_passes * count * depth / 2));
    x_pairs = memory.data();
    x_steps.resize(num_passes * count);
    parallel_for(pool, divide_up(count, kPanel), [&](int64_t task) {
      for (int64_t row = task * kPanel; row < std::min((task + 1) * kPanel, count); ++row) {
        for (int64_t start = 0; start < x_width; start += depth) {
          const int64_t number = start / depth * count + row;
          const float* values = x + rows[row] * x_width + start;
          const int64_t length = std::min(depth, x_width - start);
          x_steps[number] = round_vector(values, length, x_pairs + number * depth / 2);
        }
      }
    });
  }

  // As `reuse_weights`, with each block rounded after it is widened.
  void reuse_rounded_weights(int64_t first, int64_t end, int64_t first_panel,
                             int64_t end_panel) const {
    thread_local std::vector<PanelRow> wide_memory;
    thread_local std::vector<PairRow> pair_memory;
    const int64_t stride = depth / 2;
    PanelRow* wide = aligned_rows(wide_memory, depth);
    PairRow* block = aligned_rows(pair_memory, kBlockPanels * stride);
    PanelRow column_steps[kBlockPanels];
    for (int64_t start = 0; start < x_width; start += depth) {
      const int64_t count = std::min(depth, x_width - start);
      const int64_t padded = divide_up(count, kPanel) * kPanel;
      for (int64_t n = 0; n < end_panel - first_panel; ++n) {
        unpack(first_panel + n, start, wide);
        std::fill(wide + count, wide + padded, PanelRow());
        column_steps[n] = round_columns(wide, padded, block + n * stride);
      }
      const int64_t first_number = start / depth * rows.size();
      const int32_t* inputs = x_pairs + first_number * stride;
      const float* row_steps = x_steps.data() + first_number;
      for (int64_t row = first; row < end; row += kTileRows) {
        for (int64_t n = 0; n < end_panel - first_panel; ++n) {
          const PairRow* pairs = block + n * stride;
          multiply(
              row, std::min(row + kTileRows, end), padded / 2,
              [=](int64_t r) { return inputs + r * stride; }, [=](int64_t k) { return pairs[k]; },
              [&](int64_t r, const PairRow& sums) {
                add_sums(r, first_panel + n, start, unrounded(sums, row_steps[r], column_steps[n]));
              });
        }
      }
    }
  }

  void add_sums(int64_t row, int64_t panel, int64_t start, const PanelRow& sums) const {
    float* place = y + rows[row] * y_width + panel * kPanel;
    if (start == 0) *reinterpret_cast<PanelRow*>(place) = sums;
    if (start > 0) add_to(place, sums);
  }

  // Rows lie too far apart for the processor to foresee. Each panel fetches its own outputs in the
  // rows first:end, and a share of their inputs.
  void prefetch(int64_t first, int64_t end, int64_t panel, int64_t start) const {
    const int64_t share = depth / kBlockPanels;
    for (int64_t row = first; row < end; ++row) {
      __builtin_prefetch(y + rows[row] * y_width + panel * kPanel, 1, 2);
      const float* inputs = x + rows[row] * x_width + start + panel % kBlockPanels * share;
      for (int64_t k = 0; k < share; k += kLineFloats) __builtin_prefetch(inputs + k, 0, 2);
    }
  }

  // Writes the weights of the terms from `start` on, for one panel of y.
  void unpack(int64_t panel, int64_t start, PanelRow* wide) const {
    const int64_t count = std::min(depth, x_width - start);
    if (!is_transposed) {
      for (int64_t k = 0; k < count; ++k) wide[k] = widen(weights[panel * num_inputs + start + k]);
      return;
    }
    for (int64_t k = 0; k < count; k += kPanel) {
      const Stored* stored = weights + (start + k) / kPanel * num_inputs;
      for (int column = 0; column < kPanel; ++column) {
        const int64_t input = panel * kPanel + column;
        const PanelRow outputs = input < num_inputs ? widen(stored[input]) : PanelRow{};
        for (int n = 0; n < kPanel; ++n) wide[k + n].values()[column] = outputs.values()[n];
      }
    }
  }

  // Adds the terms from `start` on to one panel of y, in the rows first:end of `rows`.
  template <class Right>
  void add_terms(int64_t first, int64_t end, int64_t panel, int64_t start, Right right) const {
    const int64_t* numbers = rows.data();
    const float* inputs = x + start;
    multiply(
        first, end, std::min(depth, x_width - start),
        [=, width = x_width](int64_t r) { return inputs + numbers[r] * width; }, right,
        [=](int64_t r, const PanelRow& sums) { add_sums(r, panel, start, sums); });
  }
};

inline ffi::Error product(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> x, ffi::AnyBuffer panels,
                          ffi::BufferR0<ffi::S32> layer, ffi::ResultBufferR2<ffi::F32> y,
                          bool is_transposed, bool may_round) {
  const auto shape = panels.dimensions();  // layers, panels, inputs, kPanel
  const int64_t offset = *layer.typed_data() * shape[1] * shape[2];
  auto run = [&](const auto* weights) {
    Product<std::decay_t<decltype(*weights)>> work{
        x.typed_data(),  x.dimensions()[1],  weights + offset, shape[2],
        y->typed_data(), y->dimensions()[1], is_transposed, may_round};
    work.run(pool, x.dimensions()[0]);
  };
  if (panels.element_type() == ffi::U16) {
    run(static_cast<const ShortPanelRow*>(panels.untyped_data()));
  } else {
    run(static_cast<const PanelRow*>(panels.untyped_data()));
  }
  return ffi::Error::Success();
}

}  // namespace dtjax
