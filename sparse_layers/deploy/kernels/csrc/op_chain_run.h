// Running the operator that runs several layers as one. A part of operator.cc.

// A Chain, with what it points to. A method that returns false has met what only a layer's own
// operator handles: a tensor that broadcasts, an empty one, or an error.
class ChainBuilder {
 public:
  bool start(const Tensor& x, bool is_tokens) {
    const Shape shape = x.shape();
    if (x.numel() == 0 || (is_tokens ? shape.empty() : shape.size() != 4)) return false;
    chain_.is_tokens = is_tokens, chain_.images = is_tokens ? x.numel() / shape.back() : shape[0];
    results_ = {add_value(shape, values<float>(x, "input"))};
    return true;
  }

  bool add(ChainLayer& layer) {
    Link link = {static_cast<Link::Kind>(layer.settings.kind), results_[layer.settings.source + 1]};
    Shape shape = shapes_[link.source];
    const bool suits = link.kind == Link::kLayerNorm   ? add_norm(layer, link, shape)
                       : link.kind == Link::kAttention ? add_attention(layer, link, shape)
                                                       : add_window(layer, link, shape);
    if (!suits || std::count(shape.begin(), shape.end(), 0)) return false;
    results_.push_back(link.output = add_value(shape, nullptr));
    chain_.links.push_back(link);
    return true;
  }

  Tensor run() {
    Tensor y = new_tensor(shapes_.back());
    chain_.values.back().given = y.data<float>();
    const ChainRun run(chain_);
    Tensor memory = new_tensor({std::max<int64_t>(run.floats(), OutputPool::kSmallest)});
    run.run(memory.data<float>());
    return y;
  }

 private:
  int add_value(const Shape& shape, const float* given) {
    float* data = const_cast<float*>(given);  // only the last value is written
    chain_.values.push_back(chain_.is_tokens ? Chain::Value{shape.back(), 1, 1, data}
                                             : Chain::Value{shape[1], shape[2], shape[3], data});
    shapes_.push_back(shape);
    return shapes_.size() - 1;
  }

  bool add_norm(const ChainLayer& layer, Link& link, const Shape& shape) {
    link.norm = {0, 0, nullptr, layer.gamma->data, layer.beta->data, layer.number, nullptr};
    return layer.gamma->count == shape.back() && layer.beta->count == shape.back();
  }

  bool add_attention(const ChainLayer& layer, Link& link, Shape& shape) {
    const int64_t heads = layer.settings.inputs, outputs = layer.settings.outputs;
    link.keys = results_[layer.settings.second + 1],
    link.values = results_[layer.settings.third + 1];
    if (shape.size() != 3 || shapes_[link.keys] != shape || shapes_[link.values][2] != outputs ||
        shape[2] % heads || outputs % heads) {
      return false;
    }
    const Shape scores = {shape[0], heads, shape[1], shape[1]};
    const Shape mask = padded(layer.mask ? layer.mask->shape() : Shape()), m = strides_of(mask);
    const float* terms = layer.mask ? values<float>(*layer.mask, "mask") : nullptr;
    link.attention = {shape[0],        heads, shape[1], shape[1], shape[2] / heads,
                      outputs / heads, {},    {},       {},       {terms, m[0], m[1], m[2], m[3]},
                      layer.number,    {}};
    shape[2] = outputs;
    return std::equal(mask.begin(), mask.end(), scores.begin(), fits);
  }

  // Adds a product or a pool.
  bool add_window(ChainLayer& layer, Link& link, Shape& shape) {
    const LinkSettings& settings = layer.settings;
    const bool is_pool = link.kind == Link::kMaxPool;
    const int inputs = is_pool ? shape[1] : settings.inputs;
    const int outputs = is_pool ? shape[1] : settings.outputs;
    const Geometry geometry(shape, inputs, outputs, settings.window, chain_.is_tokens);
    shape = geometry.output, link.down = geometry.down, link.across = geometry.across;
    if (is_pool) {
      layer.steps.emplace(outputs);
    } else {
      link.weight = &weights_.emplace_back(weight_for(*layer.weight, inputs, outputs, geometry));
      link.cache = caches_.emplace_back(cache_for(*layer.weight)).get();
    }
    link.epilogue = layer.steps->epilogue();
    if (!layer.steps->has_residual) return true;
    if (layer.adds_earlier_value()) {
      link.residual = results_[settings.second + 1];
      return shapes_[link.residual] == shape;
    }
    link.residual = add_value(shape, link.epilogue.residual);
    return layer.steps->residual.shape() == shape;
  }

  Chain chain_;
  std::vector<Shape> shapes_;  // of each value
  std::vector<int> results_;   // the values of X and of each layer's output
  std::deque<PackedWeight> weights_;
  std::vector<std::shared_ptr<GroupedCache>> caches_;
};

// Runs each layer as its own operator, and frees each of `results` after its last reader.
Tensor one_by_one(std::vector<ChainLayer>& layers, std::vector<Tensor>& results) {
  std::vector<size_t> last_reader(layers.size() + 1);
  for (size_t i = 0; i < layers.size(); ++i) {
    const LinkSettings& link = layers[i].settings;
    for (int read : {link.source, link.second, link.third}) {
      if (LinkSettings::kInput <= read && read < static_cast<int>(i)) last_reader[read + 1] = i;
    }
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    results.push_back(layers[i].run_alone(results));
    layers[i].steps.reset();  // which may hold a residual
    for (size_t value = 0; value <= i; ++value) {
      if (last_reader[value] == i) results[value] = Tensor();
    }
  }
  return results.back();
}

std::vector<Tensor> chain(const Tensor& given, const std::vector<Tensor>& operands,
                          const Tensor& factors, const std::vector<int>& links,
                          const std::vector<std::string>& steps, const std::vector<float>& numbers,
                          const std::vector<int>& lengths) {
  return guarded([&] {
    reset_onednn_layout();  // in place of `input`, where only chains read the program's input
    const std::vector<LinkSettings> settings = settings_of(links);
    require(steps.size() == settings.size(), "the operator's steps are malformed");
    Arguments arguments(operands, numbers);
    arguments.use_table(factors, lengths);
    std::vector<ChainLayer> layers;
    layers.reserve(settings.size());
    for (size_t i = 0; i < settings.size(); ++i)
      layers.emplace_back(settings[i], steps[i], arguments);

    std::vector<Tensor> results = {plain(given)};
    ChainBuilder builder;
    if (builder.start(results[0], settings[0].window.empty()) &&
        std::all_of(layers.begin(), layers.end(),
                    [&](auto& layer) { return builder.add(layer); })) {
      return builder.run();
    }
    return one_by_one(layers, results);
  });
}
