// The attention operator. A part of operator.cc.
//
// Its `axes` hold four numbers for each of q, k, v and the output: which of the tensor's axes are
// the batch, the heads, the rows and the columns. So transposes around it cost nothing.

enum Operand { kQueries, kKeys, kValues, kOutputs };

// Returns four numbers, one for each axis of an operand, as batch, heads, rows and columns.
Shape in_order(const Shape& numbers, const std::vector<int>& axes, Operand operand) {
  static const int kAll[] = {0, 1, 2, 3};
  require(axes.size() == 16 && std::is_permutation(kAll, kAll + 4, axes.begin() + 4 * operand) &&
              (axes[4 * operand + 3] == 3 || operand == kKeys || operand == kValues),
          "the operator's axes are malformed");
  require(numbers.size() == 4, "attention needs inputs with four axes, got shape ", numbers);
  Shape ordered(4);
  for (int i = 0; i < 4; ++i) ordered[i] = numbers[axes[4 * operand + i]];
  return ordered;
}

// Returns a contiguous tensor's strides, with zero for an axis that may be broadcast.
Shape strides_of(const Shape& shape) {
  Shape strides(shape.size());
  for (int64_t i = shape.size() - 1, size = 1; i >= 0; size *= shape[i--]) {
    strides[i] = shape[i] == 1 ? 0 : size;
  }
  return strides;
}

// Returns a mask's shape with four axes.
Shape padded(Shape mask) {
  require(mask.size() <= 4, "an attention mask has at most four axes, got shape ", mask);
  mask.insert(mask.begin(), 4 - mask.size(), 1);
  return mask;
}

bool fits(int64_t size, int64_t wanted) { return size == wanted || size == 1; }

// Returns the size that two sizes broadcast to, if they can.
int64_t broadcast(int64_t size, int64_t other) {
  return size == 1 || (size == kUnknown && other > 1) ? other : size;
}

Shape attended(const Shape& q, const Shape& k, const Shape& v, const Shape& mask,
               const std::vector<int>& axes) {
  Shape sizes = in_order(q, axes, kQueries), shape(4);
  const Shape keys = in_order(k, axes, kKeys), rows = in_order(v, axes, kValues);
  for (const Shape& other : {keys, rows, padded(mask)}) {
    for (int i = 0; i < 2; ++i) sizes[i] = broadcast(sizes[i], other[i]);
  }
  sizes[2] = broadcast(sizes[2], padded(mask)[2]);
  sizes[3] = rows[3];
  const Shape places = in_order({0, 1, 2, 3}, axes, kOutputs);
  for (int i = 0; i < 4; ++i) shape[places[i]] = sizes[i];
  return shape;
}

std::vector<Shape> attention_shape(const Shape& q, const Shape& k, const Shape& v,
                                   Optional<Shape> mask, const std::vector<int>& axes, float) {
  return inferred(4, [&] { return attended(q, k, v, mask ? *mask : Shape(), axes); });
}

// Computes softmax(scale * q k^T + mask) v. The mask may broadcast a single query or key.
std::vector<Tensor> attention(const Tensor& given_q, const Tensor& given_k, const Tensor& given_v,
                              Optional<Tensor> given_mask, const std::vector<int>& axes,
                              float scale) {
  return guarded([&] {
    const Tensor q = plain(given_q), k = plain(given_k), v = plain(given_v);
    const Tensor mask = given_mask ? plain(*given_mask) : Tensor();
    const Shape masks = padded(given_mask ? mask.shape() : Shape());
    Tensor y = new_tensor(attended(q.shape(), k.shape(), v.shape(), masks, axes));
    const Shape out = in_order(y.shape(), axes, kOutputs),
                queries = in_order(q.shape(), axes, kQueries);
    const Shape keys = in_order(k.shape(), axes, kKeys), rows = in_order(v.shape(), axes, kValues);
    bool matches = keys[3] == queries[3] && rows[2] == broadcast(keys[2], masks[3]) &&
                   fits(masks[2], out[2]) && fits(masks[3], rows[2]);
    for (const Shape& shape : {queries, keys, rows, masks}) {
      matches = matches && fits(shape[0], out[0]) && fits(shape[1], out[1]);
    }
    require(matches, "attention cannot combine queries ", queries, ", keys ", keys, ", values ",
            rows, " and a mask ", masks);
    if (y.numel() == 0) return y;
    if (k.numel() == 0 || v.numel() == 0) return paddle::experimental::zeros_like(y);
    const auto heads = [&](const Tensor& tensor, Operand operand) {
      const Shape s = in_order(strides_of(tensor.shape()), axes, operand);
      return Heads<const float>{values<float>(tensor, "input"), s[0], s[1], s[2], s[3]};
    };
    const Shape m = strides_of(masks), s = in_order(strides_of(y.shape()), axes, kOutputs);
    compute(Attention{out[0],
                      out[1],
                      out[2],
                      rows[2],
                      keys[3],
                      out[3],
                      heads(q, kQueries),
                      heads(k, kKeys),
                      heads(v, kValues),
                      {given_mask ? values<float>(mask, "mask") : nullptr, m[0], m[1], m[2], m[3]},
                      scale,
                      {y.data<float>(), s[0], s[1], s[2], s[3]}});
    return y;
  });
}
