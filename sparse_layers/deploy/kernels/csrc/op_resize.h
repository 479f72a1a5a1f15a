// The operator that resizes images with Paddle's plain kernels. A part of operator.cc.
//
// A predictor would give Paddle's own operator to oneDNN, which picks other pixels or fails.

// Scale factors, which Paddle takes as floats in some versions and as doubles in others.
struct Factors {
  std::string words;

  template <typename T>
  operator std::vector<T>() const {
    std::istringstream text(words);
    text.imbue(std::locale::classic());
    return {std::istream_iterator<T>(text), std::istream_iterator<T>()};
  }
};

std::vector<Shape> resize_shape(const Shape& x, Optional<Shape>, Optional<std::vector<Shape>>,
                                Optional<Shape>, const std::string&, const std::string&,
                                const std::vector<int>&, const std::string&, bool, int) {
  return {Shape(x.size(), kUnknown)};
}

// The arguments are those of Paddle's `nearest_interp` and `bilinear_interp`.
std::vector<Tensor> resize(const Tensor& given, Optional<Tensor> size,
                           Optional<std::vector<Tensor>> sides, Optional<Tensor> given_scale,
                           const std::string& method, const std::string& axes,
                           const std::vector<int>& output, const std::string& factors,
                           bool align_corners, int align_mode) {
  require(output.size() == 3, "the operator's output size is malformed");
  paddle::optional<Tensor> scale;
  if (given_scale) scale = plain(*given_scale);
  const auto interpolate = [&](const auto&... arguments) {
    return method == "nearest" ? paddle::experimental::nearest_interp(arguments...)
                               : paddle::experimental::bilinear_interp(arguments...);
  };
  return {interpolate(plain(given), size, sides, scale, axes, output[0], output[1], output[2],
                      Factors{factors}, method, align_corners, align_mode)};
}
