// Writes a group's channels-first outputs straight from its sums in registers, with the bits that a
// Finisher would give. It serves a tile within one image, and a short activation. A part of int8.h.

template <int kVectors>
class GroupWriter {
 public:
  SPARSE_LAYERS_INLINE GroupWriter(const Product& p, const Task& task, int64_t channel,
                                   const QuantizedTokens& tokens, const OutputLines& lines)
      : e_(p.epilogue),
        lines_(lines),
        tokens_(tokens),
        tail_(task.tokens - (kVectors - 1) * kWidth),
        row_sums_(p.weight.row_sums + channel) {
    e_.scale += channel, e_.shift += channel, e_.after_scale += channel, e_.after_shift += channel;
    applies_ = !p.layout.y_last && is_piecewise(e_.activation) &&
               task.first_token % p.pixels() + task.tokens <= p.pixels();
    const auto is_set = [](int32_t zero) { return zero != 0; };
    has_zeros_ = std::any_of(tokens.zeros, tokens.zeros + task.tokens, is_set);
    // Then floats hold a sum and its offset exactly, and multiply faster than integers.
    fits_floats_ = p.weight.columns() * 4 * 128 * 254 <= 1 << 24;
  }

  bool applies() const { return applies_; }

  // Each branch and each factor serves all rows, since even those loads count.
  SPARSE_LAYERS_INLINE void write(const RowGroup& group,
                                  const Bits (&sums)[kGroupRows][kVectors]) const {
    constexpr int kCount = kGroupRows * kVectors;
    const uint32_t rows = load<uint32_t>(group.rows);
    const auto row = [&](int i) -> size_t { return rows >> i / kVectors * 8 & 255; };
    const auto at = [](int i) { return i % kVectors * kWidth; };
    const auto is_tail = [](int i) { return i % kVectors == kVectors - 1; };
    Floats x[kCount];
    if (has_zeros_ && !fits_floats_) {
      SPARSE_LAYERS_EACH(i) {
        const Bits offset =
            load<Bits>(tokens_.zeros + at(i)) * static_cast<uint32_t>(row_sums_[row(i)]);
        x[i] = to_floats((Ints)(sums[i / kVectors][i % kVectors] - offset));
      }
    } else {
      SPARSE_LAYERS_EACH(i) x[i] = to_floats((Ints)sums[i / kVectors][i % kVectors]);
      if (has_zeros_) SPARSE_LAYERS_EACH(i) {
          x[i] -=
              to_floats(load<Ints>(tokens_.zeros + at(i))) * to_floats(Ints{} + row_sums_[row(i)]);
        }
    }
    SPARSE_LAYERS_EACH(i)
    x[i] = x[i] * load(tokens_.steps + at(i)) * e_.scale[row(i)] + e_.shift[row(i)];
    if (e_.residual) SPARSE_LAYERS_EACH(i) {
        const float* from = lines_.residual(row(i)) + at(i);
        x[i] += is_tail(i) ? tail_.load(from) : load(from);
      }
    activate_piecewise(e_.activation, x);
    if (e_.has_after)
      SPARSE_LAYERS_EACH(i) x[i] = x[i] * e_.after_scale[row(i)] + e_.after_shift[row(i)];
    SPARSE_LAYERS_EACH(i) {
      float* to = lines_.y(row(i)) + at(i);
      is_tail(i) ? tail_.store(to, x[i]) : store(to, x[i]);
    }
  }

 private:
  Epilogue e_;
  const OutputLines lines_;
  const QuantizedTokens& tokens_;
  const FirstLanes tail_;
  const int32_t* const row_sums_;
  bool applies_, has_zeros_, fits_floats_;
};
