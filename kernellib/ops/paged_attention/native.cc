#include "kernellib/backends/native/handler.h"

namespace kernellib {

// The query heads of one KV head are its rows, ordered by query and then by head.
struct Attention {
  const float* queries;
  const void *keys, *values;
  const int32_t *table, *lengths;
  const float *logit_factors, *result_factors, *sinks;
  float* out;
  int64_t batch, kv_heads, group, q_len, key_dim, value_dim, pages, page_size, columns, window;
  // In tokens: from one KV head to the next, and from one slot to the next.
  int64_t head_stride, slot_stride;
  float soft_cap;

  int64_t LastSeen(int64_t sequence, int64_t row) const {
    return lengths[sequence] - q_len + row / group;
  }
  int64_t FirstSeen(int64_t sequence, int64_t row) const {
    return std::max<int64_t>(LastSeen(sequence, row) + 1 - window, 0);
  }
  int64_t Place(int64_t sequence, int64_t head, int64_t row) const {
    return ((sequence * kv_heads + head) * group + row % group) * q_len + row / group;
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

constexpr int64_t kFewestTokensOfAPart = 128;

// About the bytes that could be read in the same time. Beyond four rows, arithmetic sets it.
int64_t Cost(const Attention& a, const Piece& piece) {
  return (piece.end - piece.begin + 1) * CeilDiv(piece.rows, 4) * (a.key_dim + a.value_dim) * 2;
}

// Whether its length, or a page that it needs, is out of range. It must judge as sequences.py does.
bool IsInvalid(const Attention& a, int64_t sequence) {
  const int64_t length = a.lengths[sequence];
  if (length < 0 || length > a.columns * a.page_size) return true;
  const int32_t* pages = a.table + sequence * a.columns;
  const int64_t first_column = a.FirstSeen(sequence, 0) / a.page_size;
  return std::any_of(pages + first_column, pages + CeilDiv(length, a.page_size),
                     [&](int32_t page) { return page >= a.pages; });
}

// The rows of an invalid sequence get NaN, and no piece.
std::vector<Piece> WholePieces(const Attention& a) {
  std::vector<Piece> pieces;
  const int64_t rows = a.group * a.q_len;
  for (int64_t sequence = 0; sequence < a.batch; ++sequence) {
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
  int64_t cost = 0, partial_rows = 0;
  for (const Piece& piece : whole) cost += Cost(a, piece);
  const int64_t tasks = threads.TasksFor(cost), share = CeilDiv(cost, tasks);
  const std::vector<Piece> pieces = Cut(a, whole, share, partial_rows);

  std::vector<size_t> starts{0};  // Of each task's pieces.
  int64_t taken = 0;
  for (size_t i = 0; i < pieces.size(); taken += Cost(a, pieces[i++])) {
    if (taken >= share * int64_t(starts.size())) starts.push_back(i);
  }
  starts.push_back(pieces.size());

  const int64_t width = kFloatsOfSums + a.value_dim, rows = std::min(kMostRows, a.group * a.q_len);
  const Scratch<float> partials(partial_rows * width);
  threads.Run(starts.size() - 1, [&](int64_t task) {
    const int64_t working = KL_DISPATCH(WorkingFloats(a, rows));
    const Scratch<float> own(working + rows * width);
    const Scratch<uintptr_t> lines(kBlockTokens * ((a.key_dim + a.value_dim) * sizeof(T) / 64 + 2));
    for (size_t i = starts[task]; i < starts[task + 1]; ++i) {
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

ffi::Error PagedAttention(ffi::ThreadPool pool, Input queries, Input keys, Input values,
                          Indices table, Indices lengths, Input logit_factors, Input result_factors,
                          Input sinks, bool heads_first, int64_t window, float soft_cap,
                          Output out) {
  const auto shape = queries.dimensions(), stored = values.dimensions();
  const int64_t pages = stored[heads_first], page_size = stored[heads_first + 1];
  const Attention a{Data<float>(queries),
                    keys.untyped_data(),
                    values.untyped_data(),
                    table.typed_data(),
                    lengths.typed_data(),
                    Data<float>(logit_factors),
                    Data<float>(result_factors),
                    Data<float>(sinks),
                    Data<float>(*out),
                    shape[0],
                    shape[1],
                    shape[2],
                    shape[3],
                    shape[4],
                    stored[3],
                    pages,
                    page_size,
                    table.dimensions()[1],
                    window,
                    heads_first ? pages * page_size : 1,
                    heads_first ? 1 : shape[1],
                    soft_cap};
  return WithThreads(pool, [&](const Threads& threads) {
    PrepareOutput(a.out, out->size_bytes());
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
               .Attr<bool>("heads_first")
               .Attr<int64_t>("window")
               .Attr<float>("soft_cap")
               .Ret<Input>());

}  // namespace kernellib
