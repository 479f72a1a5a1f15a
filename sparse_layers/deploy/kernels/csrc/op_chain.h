// Reading the arguments of the operator that runs several layers as one. A part of operator.cc.
//
// `links` holds the numbers of a LinkSettings for each layer, and `steps` a string for each. The
// last layer gives the output. The layers take the operands, factors and numbers in order:
//   a product: its packed weight, and what its steps name
//   a layer norm: its weight and its bias as factors, and its epsilon
//   attention: its mask if its steps are "mask", and its scale

struct LinkSettings {
  static constexpr size_t kNumbers = 16;
  // In place of an earlier layer's index: X; and for a residual, the next operand or none.
  static constexpr int kInput = -1, kOperand = -2;

  int kind, source;
  int second, third;  // a product's residual; or attention's keys and values
  int inputs;         // of a product; or attention's heads
  int outputs;
  std::vector<int> window;  // empty for tokens, which are stored with ten zeros

  // Returns the output's shape for an input of this shape.
  Shape shape_after(Shape x) const {
    if (kind == Link::kProduct) return product_shape(x, inputs, outputs, window, window.empty())[0];
    if (kind == Link::kMaxPool) return pool_shape(x, window)[0];
    if (kind == Link::kAttention && !x.empty()) x.back() = outputs;
    return x;
  }
};

std::vector<LinkSettings> settings_of(const std::vector<int>& links) {
  constexpr const char* kMalformed = "the chain's links are malformed; upgrade sparse_layers";
  require(!links.empty() && links.size() % LinkSettings::kNumbers == 0, kMalformed);
  const bool is_images = links[6] != 0;
  std::vector<LinkSettings> all;
  for (auto at = links.begin(); at != links.end(); at += LinkSettings::kNumbers) {
    const LinkSettings link = {
        at[0], at[1], at[2], at[3], at[4], at[5], {at + 6, at + 6 + 10 * is_images}};
    const auto is_earlier = [&](int index) {
      return LinkSettings::kInput <= index && index < static_cast<int>(all.size());
    };
    const bool is_known =
        link.kind == Link::kProduct
            ? is_earlier(link.second) || link.second == LinkSettings::kOperand
        : link.kind == Link::kAttention
            ? !is_images && is_earlier(link.second) && is_earlier(link.third) && link.inputs > 0
            : link.kind == (is_images ? Link::kMaxPool : Link::kLayerNorm);
    require(is_known && is_earlier(link.source) && link.outputs >= 0, kMalformed);
    all.push_back(link);
  }
  return all;
}

std::vector<Shape> chain_shape(const Shape& x, const std::vector<Shape>&, const Shape&,
                               const std::vector<int>& links, const std::vector<std::string>&,
                               const std::vector<float>&, const std::vector<int>&) {
  return inferred(x.size(), [&] {
    std::vector<Shape> shapes = {x};
    for (const LinkSettings& link : settings_of(links)) {
      shapes.push_back(link.shape_after(shapes[link.source + 1]));
    }
    return shapes.back();
  });
}

// One layer with its arguments.
struct ChainLayer {
  const LinkSettings& settings;
  const Tensor* weight = nullptr;
  std::optional<Steps> steps;
  std::optional<Factor> gamma, beta;
  paddle::optional<Tensor> mask;
  float number = 0;  // the epsilon or the scale

  ChainLayer(const LinkSettings& settings, const std::string& words, Arguments& arguments)
      : settings(settings) {
    if (settings.kind == Link::kProduct) {
      weight = &arguments.tensor();
      steps.emplace(settings.outputs);
      steps->parse(words, arguments, settings.second == LinkSettings::kOperand);
    } else if (settings.kind == Link::kLayerNorm) {
      gamma = arguments.factor(), beta = arguments.factor(), number = arguments.number();
    } else if (settings.kind == Link::kAttention) {
      if (words == "mask") mask = plain(arguments.tensor());
      number = arguments.number();
    }
  }

  bool adds_earlier_value() const {
    return steps && steps->has_residual && settings.second != LinkSettings::kOperand;
  }

  // Runs the layer as its own operator would. `earlier` holds X and the earlier layers' outputs.
  Tensor run_alone(const std::vector<Tensor>& earlier) {
    const Tensor& x = earlier[settings.source + 1];
    const std::vector<int>& window = settings.window;
    if (settings.kind == Link::kMaxPool) return pool(x, window)[0];
    if (settings.kind == Link::kLayerNorm) return normalized(x, *gamma, *beta, number);
    if (settings.kind == Link::kProduct) {
      if (adds_earlier_value()) steps->residual = earlier[settings.second + 1];
      return product(x, *weight, settings.inputs, settings.outputs, window, window.empty(), *steps);
    }
    const auto heads = [&](int index) {
      const Shape shape = earlier[index + 1].shape();
      require(shape.size() == 3, "attention needs tokens with three axes, got shape ", shape);
      const Shape split = {shape[0], shape[1], settings.inputs, shape[2] / settings.inputs};
      return paddle::experimental::reshape(earlier[index + 1], split);
    };
    const Tensor y =
        attention(heads(settings.source), heads(settings.second), heads(settings.third), mask,
                  {0, 2, 1, 3, 0, 2, 1, 3, 0, 2, 1, 3, 0, 2, 1, 3}, number)[0];
    return paddle::experimental::reshape(y, Shape{y.shape()[0], y.shape()[1], settings.outputs});
  }
};
