// Vectors rounded to 16-bit integers, which x86 processors multiply twice as fast as floats.
//
// Each vector is first scaled to one Euclidean length. By the Cauchy-Schwarz inequality, the
// product of two such vectors then fits in 32 bits, whatever their values.
#pragma once

#include <cmath>

#include "tile.h"

namespace dtjax {

constexpr float kLength = 32000;  // leaves room below 2^15 for rounding up

// Two integers in each lane, and so the terms k and k + kLanes of a product.
struct PairRow {
  Ints half[2];

  PairRow(Ints low = Ints{}, Ints high = Ints{}) : half{low, high} {}
  PairRow(const PairRow& other) : PairRow(other.half[0], other.half[1]) {}
  void operator=(const PairRow& other) { half[0] = other.half[0], half[1] = other.half[1]; }
};

// Returns `low` and `high`, times `per_step` and rounded, as the two integers of each lane.
inline Ints as_pairs(Floats low, Floats high, Floats per_step) {
  return ((Ints)(low * per_step + kRounder) & 0xFFFF) | ((Ints)(high * per_step + kRounder) << 16);
}

inline float step_for(float sum_of_squares) { return std::sqrt(sum_of_squares) / kLength; }
inline float inverse(float step) { return step > 0 ? 1 / step : 0; }

// Rounds `count` values, and returns what one integer step is worth.
inline float round_vector(const float* values, int64_t count, int32_t* pairs) {
  thread_local std::vector<PanelRow> memory;
  const int64_t num_rows = divide_up(count, kPanel);
  PanelRow* rows = aligned_rows(memory, num_rows);
  rows[num_rows - 1] = PanelRow();
  std::copy_n(values, count, rows->values());
  PanelRow squares;
  for (int64_t k = 0; k < num_rows; ++k) squares.add_squares(rows[k]);
  const float step = step_for(std::accumulate(squares.values(), squares.values() + kPanel, 0.0f));
  const Floats per_step = Floats{} + inverse(step);
  for (int64_t k = 0; k < num_rows; ++k) {
    reinterpret_cast<Ints*>(pairs)[k] = as_pairs(rows[k].half[0], rows[k].half[1], per_step);
  }
  return step;
}

// The same for each column of `count` rows, which is a multiple of kPanel.
inline PanelRow round_columns(const PanelRow* rows, int64_t count, PairRow* pairs) {
  PanelRow even, odd;  // two sums, since each addition waits for the last
  for (int64_t k = 0; k < count; k += 2) {
    even.add_squares(rows[k]);
    odd.add_squares(rows[k + 1]);
  }
  PanelRow steps, per_step;
  for (int column = 0; column < kPanel; ++column) {
    steps.values()[column] = step_for(even.values()[column] + odd.values()[column]);
    per_step.values()[column] = inverse(steps.values()[column]);
  }
  const Floats low = per_step.half[0], high = per_step.half[1];
  for (int64_t start = 0; start < count; start += kPanel) {
    for (int64_t k = start; k < start + kLanes; ++k) {
      *pairs++ = PairRow(as_pairs(rows[k].half[0], rows[k + kLanes].half[0], low),
                         as_pairs(rows[k].half[1], rows[k + kLanes].half[1], high));
    }
  }
  return steps;
}

// Returns integer sums as floats, for a row and columns that had these steps.
inline PanelRow unrounded(const PairRow& sums, float row_step, const PanelRow& column_steps) {
  return {__builtin_convertvector(sums.half[0], Floats) * row_step * column_steps.half[0],
          __builtin_convertvector(sums.half[1], Floats) * row_step * column_steps.half[1]};
}

}  // namespace dtjax
