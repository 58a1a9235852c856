// What both kernels are made of: vectors, a small tile of a matrix product, and a parallel loop.
//
// The vectors are GCC's and Clang's portable ones, so the same code uses AVX2, AVX-512 or NEON.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <thread>
#include <vector>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "xla/ffi/api/ffi.h"

namespace dtjax {

namespace ffi = xla::ffi;

#ifndef DTJAX_LANES  // the tests set it, to try the widths of other processors
#if defined(__AVX512F__)
#define DTJAX_LANES 16
#elif defined(__AVX__)
#define DTJAX_LANES 8
#else
#define DTJAX_LANES 4
#endif
#endif

// Whether one instruction multiplies a vector of 16-bit pairs.
#if (DTJAX_LANES == 16 && defined(__AVX512BW__)) || (DTJAX_LANES == 8 && defined(__AVX2__))
#define DTJAX_HAS_PAIRS 1
#else
#define DTJAX_HAS_PAIRS 0
#endif

constexpr int kLanes = DTJAX_LANES;
constexpr int kPanel = 2 * kLanes;  // the columns of a tile
constexpr int kTileRows = 6;        // its 12 sums then fill AVX2's registers, but for 4
constexpr int kFewestBusyRows = 4;  // with fewer, each sum waits for its last addition
constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23; a sum with it has no fraction

typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// One row of a panel: a value for each of kPanel columns.
struct PanelRow {
  Floats half[2];

  // Written out, since a compiler may copy a whole struct in pieces smaller than a vector.
  PanelRow(Floats low = Floats{}, Floats high = Floats{}) : half{low, high} {}
  PanelRow(const PanelRow& other) : PanelRow(other.half[0], other.half[1]) {}
  void operator=(const PanelRow& other) { half[0] = other.half[0], half[1] = other.half[1]; }

  float* values() { return reinterpret_cast<float*>(half); }
  const float* values() const { return reinterpret_cast<const float*>(half); }

  void add_squares(const PanelRow& other) {
    half[0] += other.half[0] * other.half[0];
    half[1] += other.half[1] * other.half[1];
  }
};

// The same in bfloat16, which is the upper half of a float32. A lane has a column of each half.
struct ShortPanelRow {
  Ints pairs;
};

inline PanelRow widen(const PanelRow& row) { return row; }
inline PanelRow widen(const ShortPanelRow& row) {
  return {(Floats)(row.pairs << 16), (Floats)(row.pairs & ~0xFFFF)};
}

inline Floats multiply_add(float factor, Floats values, Floats sums) {
  return sums + factor * values;
}

// The same for two 16-bit integers in `pair` and in each lane of `pairs`. Both products are added.
inline Ints multiply_add(int32_t pair, Ints pairs, Ints sums) {
  const Ints left = Ints{} + pair;
#if DTJAX_LANES == 16 && defined(__AVX512VNNI__)
  sums = (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)left, (__m512i)pairs);
#elif DTJAX_HAS_PAIRS && DTJAX_LANES == 16
  sums += (Ints)_mm512_madd_epi16((__m512i)left, (__m512i)pairs);
#elif DTJAX_HAS_PAIRS
  sums += (Ints)_mm256_madd_epi16((__m256i)left, (__m256i)pairs);
  asm volatile("" : "+x"(sums));  // else GCC puts off the additions, and runs out of registers
#else
  sums += (left << 16 >> 16) * (pairs << 16 >> 16) + (left >> 16) * (pairs >> 16);
#endif
  return sums;
}

// Calls store(r, sums) for each r of first:first + Rows, where sums = Σ_k left(r)[k] right(k).
template <int Rows, class Left, class Right, class Store>
inline void tile(int64_t first, int64_t depth, Left left, Right right, Store store) {
  using Row = decltype(right(0));
  using Sums = std::decay_t<decltype(right(0).half[0])>;
  decltype(left(first)) factors[Rows];
  Sums low[Rows], high[Rows];
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    factors[r] = left(first + r);
    low[r] = high[r] = Sums{};
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    const Row row = right(k);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const auto factor = factors[r][k];
      low[r] = multiply_add(factor, row.half[0], low[r]);
      high[r] = multiply_add(factor, row.half[1], high[r]);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) store(first + r, Row(low[r], high[r]));
}

// The same for the rows first:end, a tile at a time.
template <int Rows = kTileRows, class Left, class Right, class Store>
inline void multiply(int64_t first, int64_t end, int64_t depth, Left left, Right right,
                     Store store) {
  for (; first + Rows <= end; first += Rows) {
    const int64_t rest = end - first - Rows;
    if (Rows > kFewestBusyRows && 0 < rest && rest < kFewestBusyRows) break;
    tile<Rows>(first, depth, left, right, store);
  }
  if constexpr (Rows > 1) multiply<Rows - 1>(first, end, depth, left, right, store);
}

inline void add_to(float* sums, const PanelRow& addend) {
  PanelRow* row = reinterpret_cast<PanelRow*>(sums);
  row->half[0] += addend.half[0];
  row->half[1] += addend.half[1];
}

inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Returns `count` rows, on a cache line's border. They last until `memory` is used again.
template <class Row>
Row* aligned_rows(std::vector<Row>& memory, int64_t count) {
  if (int64_t(memory.size()) < count + 2) memory.resize(count + 2);
  return reinterpret_cast<Row*>((reinterpret_cast<uintptr_t>(memory.data()) + 63) & ~63ULL);
}

// Calls work(task) for each task below `count`, on XLA's threads.
//
// The caller takes tasks too, and waits only for those that have begun. So a thread that wakes late
// or is busy delays nothing.
template <class Work>
void parallel_for(ffi::ThreadPool& pool, int64_t count, const Work& work) {
  struct Progress {
    std::atomic<int64_t> begun{0}, done{0};
  };
  auto progress = std::make_shared<Progress>();
  auto take_tasks = [progress, count, work = &work] {
    for (int64_t task; (task = progress->begun++) < count; ++progress->done) (*work)(task);
  };
  for (int64_t helper = 1; helper < std::min(pool.num_threads(), count); ++helper) {
    pool.Schedule(decltype(take_tasks)(take_tasks));
  }
  take_tasks();
  while (progress->done < count) std::this_thread::yield();
}

}  // namespace dtjax
