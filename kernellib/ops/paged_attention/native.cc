// Causal attention over paged keys and values: softmax(queries . keys) . values, in float32.
//
// The pools lie as [kv_head][slot][feature] or [slot][kv_head][feature]. Queries and results lie as
// [sequence][head][query][feature], or if they are ragged as [token][head][feature], with the
// sequences' tokens one after another. The two differ only in the strides of a Sequence.
//
// The work is cut into pieces, each of some rows of one KV head of one sequence. A thread takes the
// next piece when it is free, since decoding waits for memory and prefill for arithmetic, and no
// estimate of their costs would share a mix of them evenly.

#include "kernellib/backends/native/handler.h"

namespace kernellib {

// Places count vectors of features, in the queries and the results alike.
struct Sequence {
  int64_t length, q_len;
  int64_t first_place, head_stride, query_stride;
  bool has_too_many_queries;  // For its length, or for the rows that are left.
};

// The query heads of one KV head are its rows, ordered by query and then by head.
struct Attention {
  const void *queries, *keys, *values;
  const int32_t* table;
  const Sequence* sequences;
  const float *logit_factors, *result_factors, *sinks;
  float* out;
  int64_t batch, kv_heads, group, key_dim, value_dim, pages, page_size, columns, window;
  // In tokens: from one KV head to the next, and from one slot to the next.
  int64_t head_stride, slot_stride;
  float soft_cap;
  bool has_bfloat16_queries;  // Or else they are float32.

  int64_t Rows(int64_t sequence) const { return group * sequences[sequence].q_len; }
  int64_t LastSeen(int64_t sequence, int64_t row) const {
    return sequences[sequence].length - sequences[sequence].q_len + row / group;
  }
  int64_t FirstSeen(int64_t sequence, int64_t row) const {
    return std::max<int64_t>(LastSeen(sequence, row) + 1 - window, 0);
  }
  int64_t Place(int64_t sequence, int64_t head, int64_t row) const {
    const Sequence& own = sequences[sequence];
    const int64_t query_head = head * group + row % group, query = row / group;
    return own.first_place + query_head * own.head_stride + query * own.query_stride;
  }
};

// Some rows of one KV head, over the positions from `begin` up to `end`.
struct Piece {
  int64_t sequence, head, first_row, rows, begin, end;
  // If the rows' positions are cut into several pieces: how many, and where this one's sums go.
  int64_t parts = 1, partial = -1;
};

// A row's sums are its largest logit and the total of its weights, and then its weighted values.
constexpr int64_t kFloatsOfSums = 2;
constexpr int64_t kMostRows = 64;  // Of a piece.
constexpr int64_t kBlockTokens = 32;

}  // namespace kernellib

#define KL_KERNELS "kernellib/ops/paged_attention/native_kernels.h"
#include "kernellib/backends/native/for_each_isa.h"

namespace kernellib {
namespace {

constexpr int64_t kFewestTokensOfAPart = 32;
// Within a model the helper threads are awake, so even a short context is worth sharing.
constexpr int64_t kLeastWorkerCost = 24 << 10;

// About the bytes that could be read in the same time. Beyond four rows, arithmetic sets it.
int64_t Cost(const Attention& a, const Piece& piece) {
  return (piece.end - piece.begin + 1) * CeilDiv(piece.rows, 4) * (a.key_dim + a.value_dim) * 2;
}

// Whether its length, or a page that it needs, is out of range. It must judge as sequences.py does.
bool IsInvalid(const Attention& a, int64_t sequence) {
  if (a.sequences[sequence].has_too_many_queries) return true;
  const int64_t length = a.sequences[sequence].length;
  if (length < 0 || length > a.columns * a.page_size) return true;
  const int32_t* pages = a.table + sequence * a.columns;
  const int64_t first_column = a.FirstSeen(sequence, 0) / a.page_size;
  return std::any_of(pages + first_column, pages + CeilDiv(length, a.page_size),
                     [&](int32_t page) { return page >= a.pages; });
}

// The rows of an invalid sequence get NaN, and no piece.
std::vector<Piece> WholePieces(const Attention& a) {
  std::vector<Piece> pieces;
  for (int64_t sequence = 0; sequence < a.batch; ++sequence) {
    const int64_t rows = a.Rows(sequence);
    if (rows == 0) continue;
    if (IsInvalid(a, sequence)) {
      float* out = a.out + a.Place(sequence, 0, 0) * a.value_dim;
      std::fill_n(out, a.kv_heads * rows * a.value_dim, NAN);
      continue;
    }
    for (int64_t head = 0; head < a.kv_heads; ++head) {
      for (int64_t row = 0; row < rows; row += kMostRows) {
        const int64_t count = std::min(kMostRows, rows - row);
        const int64_t begin = a.FirstSeen(sequence, row);
        const int64_t end = std::max(begin, a.LastSeen(sequence, row + count - 1) + 1);
        pieces.push_back({sequence, head, row, count, begin, end});
      }
    }
  }
  return pieces;
}

// Cuts each piece that costs more than a task's share. `partial_rows` counts the parts' rows.
std::vector<Piece> Cut(const Attention& a, const std::vector<Piece>& whole, int64_t share,
                       int64_t& partial_rows) {
  std::vector<Piece> pieces;
  for (const Piece& piece : whole) {
    const int64_t tokens = piece.end - piece.begin;
    const int64_t parts = std::min(Cost(a, piece) / share, tokens / kFewestTokensOfAPart);
    if (parts < 2) pieces.push_back(piece);
    for (int64_t part = 0; parts >= 2 && part < parts; ++part, partial_rows += piece.rows) {
      pieces.push_back({piece.sequence, piece.head, piece.first_row, piece.rows,
                        piece.begin + PartStart(tokens, parts, part),
                        piece.begin + PartStart(tokens, parts, part + 1), parts, partial_rows});
    }
  }
  return pieces;
}

// Joins the sums of a piece's parts, which follow each other, and divides.
void Finish(const Attention& a, const Piece& piece, const float* sums) {
  const int64_t width = kFloatsOfSums + a.value_dim;
  for (int64_t i = 0; i < piece.rows; ++i) {
    const int64_t row = piece.first_row + i;
    const auto of = [&](int64_t part) { return sums + (part * piece.rows + i) * width; };
    float most = of(0)[0], total = 0;
    for (int64_t part = 1; part < piece.parts; ++part) most = std::max(most, of(part)[0]);
    const auto decay = [&](int64_t part) { return std::exp(of(part)[0] - most); };
    for (int64_t part = 0; part < piece.parts; ++part) total += of(part)[1] * decay(part);
    float* out = a.out + a.Place(piece.sequence, piece.head, row) * a.value_dim;
    std::fill_n(out, a.value_dim, 0.f);
    if (total == 0) continue;
    total += std::exp(a.sinks[piece.head * a.group + row % a.group] - most);
    for (int64_t part = 0; part < piece.parts; ++part) {
      const float factor = a.result_factors[piece.head], share = decay(part) / total;
      KL_DISPATCH(AddScaled(out, of(part) + kFloatsOfSums, share, factor, a.value_dim));
    }
  }
}

template <class T>
void Attend(const Threads& threads, const Attention& a) {
  const std::vector<Piece> whole = WholePieces(a);
  int64_t cost = 0, most_rows = 0, partial_rows = 0;
  for (const Piece& piece : whole) {
    cost += Cost(a, piece);
    most_rows = std::max(most_rows, piece.rows);
  }
  const int64_t workers = std::clamp<int64_t>(cost / kLeastWorkerCost, 1, threads.count());
  // Cutting each piece in as many parts as there are workers shares any number of them evenly.
  const int64_t even = workers * std::min<int64_t>(whole.size(), 4);
  const int64_t share = workers > 1 ? cost / std::max(threads.TasksFor(cost), even) : cost;
  const std::vector<Piece> pieces = Cut(a, whole, share, partial_rows);

  const int64_t width = kFloatsOfSums + a.value_dim;
  const Scratch<float> partials(partial_rows * width);
  std::atomic<size_t> next{0};
  threads.Run(std::min<int64_t>(workers, pieces.size()), [&](int64_t) {
    const int64_t working = KL_DISPATCH(WorkingFloats(a, most_rows));
    const Scratch<float> own(working + most_rows * width);
    const Scratch<uintptr_t> lines(kBlockTokens * ((a.key_dim + a.value_dim) * sizeof(T) / 64 + 2));
    for (size_t i; (i = next++) < pieces.size();) {
      const Piece& piece = pieces[i];
      float* sums =
          piece.parts > 1 ? partials.data() + piece.partial * width : own.data() + working;
      KL_DISPATCH(SumPiece<T>(a, piece, own.data(), lines.data(), sums));
      if (piece.parts == 1) Finish(a, piece, sums);
    }
  });
  for (size_t i = 0; i < pieces.size(); i += pieces[i].parts) {
    if (pieces[i].parts > 1) Finish(a, pieces[i], partials.data() + pieces[i].partial * width);
  }
}

std::vector<Sequence> BoxedSequences(const Input& queries, const Indices& lengths) {
  const auto shape = queries.dimensions();
  const int64_t heads = shape[1] * shape[2], q_len = shape[3];
  std::vector<Sequence> sequences(lengths.element_count());
  for (int64_t i = 0; i < int64_t(sequences.size()); ++i) {
    sequences[i] = {lengths.typed_data()[i], q_len, i * heads * q_len, q_len, 1, false};
  }
  return sequences;
}

// A negative query length counts as 0, and no sequence ends past the last row.
std::vector<Sequence> RaggedSequences(const Input& queries, const Indices& lengths,
                                      const Indices& query_lengths) {
  const auto shape = queries.dimensions();
  const int64_t tokens = shape[0], heads = shape[1] * shape[2];
  std::vector<Sequence> sequences(lengths.element_count());
  int64_t start = 0;
  for (size_t i = 0; i < sequences.size(); ++i) {
    const int64_t length = lengths.typed_data()[i], wanted = query_lengths.typed_data()[i];
    const int64_t q_len = std::clamp<int64_t>(wanted, 0, tokens - start);
    sequences[i] = {length, q_len, start * heads, 1, heads, wanted > std::min(q_len, length)};
    start += q_len;
  }
  return sequences;
}

ffi::Error PagedAttention(ffi::ThreadPool pool, Input queries, Input keys, Input values,
                          Indices table, Indices lengths, Input logit_factors, Input result_factors,
                          Input sinks, std::optional<Indices> query_lengths, bool heads_first,
                          int64_t window, float soft_cap, Output out) {
  return WithThreads(pool, [&](const Threads& threads) {
    const auto shape = queries.dimensions(), stored = values.dimensions();
    const int64_t pages = stored[heads_first], page_size = stored[heads_first + 1];
    const std::vector<Sequence> sequences = query_lengths
                                                ? RaggedSequences(queries, lengths, *query_lengths)
                                                : BoxedSequences(queries, lengths);
    const Attention a{queries.untyped_data(),
                      keys.untyped_data(),
                      values.untyped_data(),
                      table.typed_data(),
                      sequences.data(),
                      Data<float>(logit_factors),
                      Data<float>(result_factors),
                      Data<float>(sinks),
                      Data<float>(*out),
                      int64_t(sequences.size()),
                      shape[1],
                      shape[2],
                      shape.back(),
                      stored[3],
                      pages,
                      page_size,
                      table.dimensions()[1],
                      window,
                      heads_first ? pages * page_size : 1,
                      heads_first ? 1 : shape[1],
                      soft_cap,
                      queries.element_type() == ffi::BF16};
    PrepareOutput(a.out, out->size_bytes());
    // Rows past the last sequence give zeros.
    const Sequence& last = sequences.back();
    const int64_t used = (last.first_place + last.q_len * a.kv_heads * a.group) * a.value_dim;
    Zero(threads, a.out + used, out->size_bytes() - used * sizeof(float));
    switch (keys.element_type()) {
      case ffi::F32:
        return Attend<float>(threads, a), ffi::Error::Success();
      case ffi::BF16:
        return Attend<BFloat16>(threads, a), ffi::Error::Success();
      case ffi::F16:
        return Attend<Float16>(threads, a), ffi::Error::Success();
      case ffi::S8:
        return Attend<int8_t>(threads, a), ffi::Error::Success();
      case ffi::F8E4M3FN:
        return Attend<Float8E4M3>(threads, a), ffi::Error::Success();
      case ffi::F8E5M2:
        return Attend<Float8E5M2>(threads, a), ffi::Error::Success();
      default:
        return ffi::Error::InvalidArgument("kernellib cannot read pools of that dtype");
    }
  });
}

}  // namespace

KL_HANDLER(paged_attention, PagedAttention,
           .Arg<Input>()
               .Arg<Input>()
               .Arg<Input>()
               .Arg<Indices>()
               .Arg<Indices>()
               .Arg<Input>()
               .Arg<Input>()
               .Arg<Input>()
               .OptionalArg<Indices>()
               .Attr<bool>("heads_first")
               .Attr<int64_t>("window")
               .Attr<float>("soft_cap")
               .Ret<Input>());

}  // namespace kernellib
