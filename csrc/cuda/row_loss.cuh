// One block per row. The first pass computes the student's and the teacher's softmax statistics
// together, rescaling them as the maxima increase. The second pass writes the gradients.
//
// Each pass computes one exponential per logit, and the first pass one more per 16 bytes. When one
// launch runs both passes, the row is cached in shared memory if it fits, so it is read once.
// The JSD has a third pass between the two, since its mixture needs both sums of exponentials.
#pragma once

#include <float.h>

#include "../common/row_loss.h"
#include "block.cuh"

namespace conmt {
namespace {

constexpr int kRowThreads = 256, kMaxRowThreads = 1024;

template <class Variant>
struct OnlineSoftmax {
  static constexpr bool kHard = Variant::kHard, kSoft = Variant::kSoft, kMutual = Variant::kMutual;
  float soft_log2e;
  bool has_hard_exp;  // the general variant with a teacher tests it

  // The maxima start finite, so that a run of -inf logits yields zeros and no NaN.
  static CONMT_DEVICE SoftmaxStats make_empty_stats() {
    return {{-FLT_MAX, 0, 0, 0}, {-FLT_MAX, 0, 0, 0}, 0};
  }

  // The arguments are logits minus their maxima.
  CONMT_DEVICE Exponentials<float> compute_exponentials(float student, float teacher) const {
    Exponentials<float> result = {};
    if (kSoft) result.student = fast_exp2(student * soft_log2e);
    if (kSoft) result.teacher = fast_exp2(teacher * soft_log2e);
    const bool is_hard = Variant::kGeneral && kSoft ? has_hard_exp : kHard;
    result.hard = is_hard ? fast_exp2(student * kLog2e) : result.student;
    result.set_diffs(student, teacher);
    return result;
  }

  static CONMT_DEVICE void rescale(LogitStats& logit_stats, float factor, float diff_shift) {
    logit_stats.sum *= factor;
    logit_stats.diff_sum =
        logit_stats.sum == 0 ? 0 : logit_stats.diff_sum * factor + logit_stats.sum * diff_shift;
  }

  // Rescales `stats` to new maxima, which must not be lower than the current ones.
  CONMT_DEVICE void update_maxima(SoftmaxStats& stats, float student_max, float teacher_max) const {
    const auto shift =
        compute_exponentials(stats.student.max - student_max, stats.teacher.max - teacher_max);
    if (kHard) stats.hard_sum *= shift.hard;
    if (kSoft) rescale(stats.student, shift.student, shift.student_diff);
    if (kSoft) rescale(stats.teacher, shift.teacher, shift.teacher_diff);
    if (!kMutual) stats.student.diff_sum = 0;
    stats.student.max = student_max;
    stats.teacher.max = teacher_max;
  }

  template <int N>
  CONMT_DEVICE void add(SoftmaxStats& stats, Values<N> student, Values<N> teacher,
                        Values<N> class_weights) const {
    float student_max = stats.student.max, teacher_max = stats.teacher.max;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      student_max = fmaxf(student_max, student.data[i]);
      if (kSoft) teacher_max = fmaxf(teacher_max, teacher.data[i]);
    }
    update_maxima(stats, student_max, teacher_max);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto term =
          compute_exponentials(student.data[i] - student_max, teacher.data[i] - teacher_max);
      stats.student.logit_sum += student.data[i] * class_weights.data[i];
      if (kHard) stats.hard_sum += term.hard;
      if (kSoft) stats.student.sum += term.student;
      if (kSoft) stats.teacher.sum += term.teacher;
      if (kSoft && term.teacher != 0) stats.teacher.diff_sum += term.teacher * term.teacher_diff;
      if (kMutual && term.student != 0) stats.student.diff_sum += term.student * term.student_diff;
      if (kMutual) stats.teacher.logit_sum += teacher.data[i];
    }
  }

  static CONMT_DEVICE SoftmaxStats add_stats(SoftmaxStats a, const SoftmaxStats& b) {
    a.student.logit_sum += b.student.logit_sum;
    if (kHard) a.hard_sum += b.hard_sum;
    if (kSoft) a.student.sum += b.student.sum;
    if (kSoft) a.teacher.sum += b.teacher.sum;
    if (kSoft) a.teacher.diff_sum += b.teacher.diff_sum;
    if (kMutual) a.student.diff_sum += b.student.diff_sum;
    if (kMutual) a.teacher.logit_sum += b.teacher.logit_sum;
    return a;
  }

  // Reduces the threads' statistics over the block. Reducing the maxima first saves exponentials.
  CONMT_DEVICE SoftmaxStats reduce_stats(SoftmaxStats stats) const {
    struct Maxima {
      float student, teacher;
    };
    const auto combine_maxima = [](Maxima a, Maxima b) {
      return Maxima{fmaxf(a.student, b.student), fmaxf(a.teacher, b.teacher)};
    };
    const Maxima thread_maxima = {stats.student.max, stats.teacher.max};
    const Maxima maxima = reduce_block(thread_maxima, Maxima{-FLT_MAX, -FLT_MAX}, combine_maxima);
    update_maxima(stats, maxima.student, maxima.teacher);
    stats = reduce_block(stats, make_empty_stats(),
                         [](SoftmaxStats a, SoftmaxStats b) { return add_stats(a, b); });
    if (!kHard) stats.hard_sum = stats.student.sum;
    return stats;
  }
};

// Distributes a row over the block's threads in packets of 16 bytes, and its unaligned ends as
// scalars. Calls consume(fetch(Constant<N>{}, column), column). A thread fetches its next packet
// before it processes the current one.
template <class T, class Fetch, class Consume>
CONMT_DEVICE void for_each_packet(const T* row, int vocab_size, bool is_vectorized, Fetch fetch,
                                  Consume consume) {
  constexpr int kPacketSize = 16 / sizeof(T);
  const int head =
      is_vectorized ? get_min(vocab_size, -uintptr_t(row) % 16 / sizeof(T)) : vocab_size;
  const int tail = vocab_size - (vocab_size - head) % kPacketSize;
  const int step = blockDim.x * kPacketSize;
  int column = head + threadIdx.x * kPacketSize;
  decltype(fetch(Constant<kPacketSize>{}, column)) next = {};
  if (column < tail) next = fetch(Constant<kPacketSize>{}, column);
#pragma unroll 1
  for (; column < tail; column += step) {
    const auto current = next;
    if (column + step < tail) next = fetch(Constant<kPacketSize>{}, column + step);
    consume(current, column);
  }
#pragma unroll 1
  for (int scalar_index = threadIdx.x; scalar_index < head + vocab_size - tail;
       scalar_index += blockDim.x) {
    const int scalar_column = scalar_index < head ? scalar_index : scalar_index - head + tail;
    consume(fetch(Constant<1>{}, scalar_column), scalar_column);
  }
}

// The student's and the teacher's logits of the same N tokens.
template <class T, int N>
struct Logits {
  static constexpr int kCount = N;
  Packet<T, N> student, teacher;
};

// The student's and the teacher's row, in global or shared memory.
template <class T, bool kSoft>
struct RowPair {
  T *student, *teacher;

  template <int N>
  CONMT_DEVICE Logits<T, N> read(int column) const {
    return {load_packet<N>(student + column),
            kSoft ? load_packet<N>(teacher + column) : Packet<T, N>{}};
  }

  template <int N>
  CONMT_DEVICE void write(Logits<T, N> logits, int column) const {
    store_packet(student + column, logits.student);
    if (kSoft) store_packet(teacher + column, logits.teacher);
  }
};

// Widens logits and, in the general variant, applies a `LogitTransform`.
template <bool kGeneral, class T, int N>
CONMT_DEVICE Values<N> transform_logits(Packet<T, N> packet, const LogitTransform& transform) {
  Values<N> logits = widen_packet(packet);
#pragma unroll
  for (int i = 0; kGeneral && i < N; ++i) logits.data[i] = transform.apply(logits.data[i]);
  return logits;
}

// Returns ones if `weights` is null. They need not have the alignment of the logits.
template <int N>
CONMT_DEVICE Values<N> load_class_weights(const float* weights, int column) {
  Values<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.data[i] = weights ? weights[column + i] : 1;
  return values;
}

template <class T>
CONMT_INLINE int64_t get_cached_element_count(int64_t vocab_size) {
  return round_up(vocab_size, 16 / sizeof(T));
}

// `is_vectorized`: all matrices have the same offset from a 16-byte boundary. kCached: the first
// pass caches its 16-byte packets in shared memory. A thread reads back only what it wrote, so that
// needs no barrier.
template <class Variant, bool kCached>
__global__ void __launch_bounds__(kCached ? kMaxRowThreads : kRowThreads, kCached             ? 1
                                                                          : Variant::kGeneral ? 2
                                                                                              : 3)
    row_loss_kernel(const RowLoss args, bool is_vectorized, float soft_log2e) {
  using T = typename Variant::Element;
  constexpr bool kSoft = Variant::kSoft, kGeneral = Variant::kGeneral;
  const int64_t row = blockIdx.x;
  const int vocab_size = args.vocab_size;
  const auto get_row = [&](const void* matrix, int64_t stride) {
    return matrix ? static_cast<T*>(const_cast<void*>(matrix)) + row * stride : nullptr;
  };
  const RowPair<T, kSoft> logits = {get_row(args.student, args.row_stride),
                                    get_row(args.teacher, args.teacher_row_stride)};
  T* const student_grad = get_row(args.student_grad, args.row_stride);
  T* const teacher_grad = kSoft ? get_row(args.teacher_grad, args.teacher_row_stride) : nullptr;
  const bool has_grads = student_grad || teacher_grad;
  T* const shared = static_cast<T*>(get_dynamic_shared_memory());
  const RowPair<T, kSoft> cached = {
      shared, kCached ? shared + get_cached_element_count<T>(vocab_size) : nullptr};

  if (!args.is_valid_row(row)) {
    if (args.terms && threadIdx.x == 0) {
      args.terms[row] = {};
      if (args.softmax_stats) args.softmax_stats[row] = {};
    }
    if (!has_grads) return;
    const auto make_zeros = [](auto count, int) { return Values<decltype(count)::value>{}; };
    for_each_packet(logits.student, vocab_size, is_vectorized, make_zeros,
                    [&](auto values, int column) {
                      if (student_grad) store_values(student_grad + column, values);
                      if (teacher_grad) store_values(teacher_grad + column, values);
                    });
    return;
  }
  if (args.has_nll_term()) {
    CONMT_DEVICE_CHECK(uint64_t(args.labels[row]) < uint64_t(vocab_size),
                       "a label is outside the vocabulary");
  }
  const int label = args.has_nll_term() ? args.labels[row] : -1;

  const OnlineSoftmax<Variant> softmax{soft_log2e, args.has_hard_exponentials()};
  const Objective& objective = args.objective;
  const LogitTransform student_transform(objective.logit_scale, objective.softcap);
  const LogitTransform teacher_transform(objective.teacher_logit_scale, objective.teacher_softcap);
  const float* const class_weight = kGeneral ? args.get_smoothing_weights() : nullptr;
  const bool is_jsd = kGeneral && kSoft && objective.jsd_weight != 0;
  const auto get_student = [&](auto packet) {
    return transform_logits<kGeneral>(packet, student_transform);
  };
  const auto get_teacher = [&](auto packet) {
    return transform_logits < kGeneral && kSoft > (packet, teacher_transform);
  };

  SoftmaxStats stats = softmax.make_empty_stats();
  if (args.terms) {
    // Read before the barriers, after which the gradients may overwrite them.
    const float student_label_logit =
        label < 0 ? 0 : get_student(load_packet<1>(logits.student + label)).data[0];
    const float teacher_label_logit =
        label < 0 || !Variant::kMutual
            ? 0
            : get_teacher(load_packet<1>(logits.teacher + label)).data[0];
    const auto fetch = [&](auto count, int column) {
      return logits.template read<decltype(count)::value>(column);
    };
    for_each_packet(logits.student, vocab_size, is_vectorized, fetch, [&](auto pair, int column) {
      constexpr int N = decltype(pair)::kCount;
      if (kCached && N > 1) cached.write(pair, column / N * N);
      softmax.add(stats, get_student(pair.student), get_teacher(pair.teacher),
                  load_class_weights<N>(class_weight, column));
    });
    stats = softmax.reduce_stats(stats);
    if constexpr (kGeneral && kSoft) {
      if (is_jsd) {
        const MixtureRatios ratios(args, stats);
        using Sums = Values<2>;  // the student's and the teacher's `diff_sum`
        Sums sums = {};
        for_each_packet(logits.student, vocab_size, is_vectorized, fetch, [&](auto pair, int) {
          const auto s = get_student(pair.student) - stats.student.max;
          const auto t = get_teacher(pair.teacher) - stats.teacher.max;
#pragma unroll
          for (int i = 0; i < decltype(pair)::kCount; ++i) {
            Exponentials<float> terms = softmax.compute_exponentials(s.data[i], t.data[i]);
            ratios.apply(terms);
            sums.data[0] += terms.student * terms.student_diff;
            sums.data[1] += terms.teacher * terms.teacher_diff;
          }
        });
        sums = reduce_block(sums, Sums{}, [](Sums a, Sums b) { return a + b; });
        stats.student.diff_sum = sums.data[0];
        stats.teacher.diff_sum = sums.data[1];
      }
    }
    if (threadIdx.x == 0) {
      args.terms[row] =
          compute_row_terms<Variant>(args, stats, row, student_label_logit, teacher_label_logit);
      if (args.softmax_stats) args.softmax_stats[row] = stats;
    }
  } else {
    stats = args.softmax_stats[row];
  }
  if (!has_grads) return;

  const RowGradient<Variant> factors(args, stats, row);
  const MixtureRatios ratios(args, stats);
  const auto refetch = [&](auto count, int column) {
    constexpr int N = decltype(count)::value;
    return kCached && N > 1 ? cached.template read<N>(column / N * N)
                            : logits.template read<N>(column);
  };
  for_each_packet(logits.student, vocab_size, is_vectorized, refetch, [&](auto pair, int column) {
    constexpr int N = decltype(pair)::kCount;
    const Values<N> student_logits = get_student(pair.student);
    const Values<N> teacher_logits = get_teacher(pair.teacher);
    const Values<N> class_weights = load_class_weights<N>(class_weight, column);
    Values<N> s = student_logits - stats.student.max;
    Values<N> t = teacher_logits - stats.teacher.max;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Exponentials<float> terms = softmax.compute_exponentials(s.data[i], t.data[i]);
      if (is_jsd) ratios.apply(terms);
      s.data[i] = factors.compute_student_grad(terms, class_weights.data[i]);
      t.data[i] = factors.compute_teacher_grad(terms);
    }
    if (unsigned(label - column) < N) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        s.data[i] -= column + i == label ? factors.student.label : 0;
        t.data[i] -= column + i == label ? factors.teacher.label : 0;
      }
    }
#pragma unroll
    for (int i = 0; kGeneral && i < N; ++i) {
      s.data[i] *= student_transform.compute_derivative(student_logits.data[i]);
      t.data[i] *= teacher_transform.compute_derivative(teacher_logits.data[i]);
    }
    if (student_grad) store_values(student_grad + column, s);
    if (teacher_grad) store_values(teacher_grad + column, t);
  });
}

void launch_row_loss(const RowLoss& args, Stream stream) {
  if (args.row_count > INT32_MAX)
    throw std::length_error("row_count (" + std::to_string(args.row_count) + ") must be < 2^31");
  if (args.vocab_size > INT32_MAX / 2)
    throw std::length_error("vocab_size (" + std::to_string(args.vocab_size) + ") must be < 2^30");
  const auto has_same_alignment = [&](const void* other) {
    return !other || (uintptr_t(other) - uintptr_t(args.student)) % 16 == 0;
  };
  const bool is_vectorized =
      has_same_alignment(args.teacher) && has_same_alignment(args.student_grad) &&
      has_same_alignment(args.teacher_grad) &&
      (args.teacher_row_stride - args.row_stride) * (args.dtype == kFloat32 ? 4 : 2) % 16 == 0;
  const float soft_log2e = kLog2e / args.objective.temperature;
  const bool both_passes = args.terms && (args.student_grad || args.teacher_grad);
  // About 32 logits per thread, so that the reduction stays a small part of the work.
  const int64_t thread_count = round_up(ceil_div(args.vocab_size, 32), 32);

  dispatch_row_variant(args, [&](auto variant) {
    using Variant = decltype(variant);
    using T = typename Variant::Element;
    Grid grid = {args.row_count, get_min(thread_count, kRowThreads)};
    const int64_t row_bytes =
        (1 + Variant::kSoft) * get_cached_element_count<T>(args.vocab_size) * sizeof(T);
    const int64_t blocks_per_sm =
        get_max_shared_bytes(stream.device) / (row_bytes + kStaticSharedBytes);
    // The general variant needs more registers than a block of kMaxRowThreads allows.
    if constexpr (!Variant::kGeneral) {
      if (both_passes && blocks_per_sm > 0) {
        // The fewer blocks share a multiprocessor, the more threads each needs to saturate the
        // bandwidth.
        grid.thread_count =
            get_min(thread_count, blocks_per_sm == 1 ? kMaxRowThreads : kMaxRowThreads / 2);
        grid.shared_bytes = row_bytes;
        return launch(row_loss_kernel<Variant, true>, grid, stream, args, is_vectorized,
                      soft_log2e);
      }
    }
    launch(row_loss_kernel<Variant, false>, grid, stream, args, is_vectorized, soft_log2e);
  });
}

}  // namespace
}  // namespace conmt
