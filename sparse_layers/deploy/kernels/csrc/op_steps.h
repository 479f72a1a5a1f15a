// The elementwise steps after a product, folded into an Epilogue. A part of operator.cc.

Activation activation_named(const std::string& name) {
  static const std::map<std::string, Activation> known = {
      {"none", Activation::kNone},          {"relu", Activation::kRelu},
      {"relu6", Activation::kRelu6},        {"hardswish", Activation::kHardSwish},
      {"silu", Activation::kSilu},          {"gelu", Activation::kGelu},
      {"gelu_tanh", Activation::kGeluTanh}, {"sigmoid", Activation::kSigmoid},
  };
  require(known.count(name), "unknown step \"", name, "\"; upgrade sparse_layers");
  return known.at(name);
}

// Steps come in this order: affine ones, a residual, an activation, and more affine ones.
class Steps {
 public:
  explicit Steps(int outputs) : outputs_(outputs), factors_(4 * int64_t{outputs}, 0) {
    std::fill_n(factors_.begin(), 2 * int64_t{outputs}, 1);
  }

  // Reads steps from words, each of which takes the next few tensors and numbers.
  void parse(const std::string& words, const Tensor* tensor, const Tensor* tensors_end,
             const std::vector<float>& numbers) {
    auto number = numbers.begin();
    const auto next = [](auto& at, auto end) -> const auto& {
      require(at != end, "the operator's steps are malformed");
      return *at++;
    };
    for (size_t start = 0, end; start < words.size(); start = end + 1) {
      end = std::min(words.find(' ', start), words.size());
      const std::string word = words.substr(start, end - start);
      if (word == "add") {
        add(next(tensor, tensors_end));
      } else if (word == "multiply") {
        multiply(next(tensor, tensors_end));
      } else if (word == "scale") {
        const float factor = next(number, numbers.end()), shift = next(number, numbers.end());
        affine([&](int) { return factor; }, [&](int) { return shift; });
      } else if (word == "standardize") {
        const Tensor &mean = next(tensor, tensors_end), &variance = next(tensor, tensors_end);
        standardize(mean, variance, next(number, numbers.end()));
      } else if (word == "residual") {
        add_residual(next(tensor, tensors_end));
      } else {
        activate(word);
      }
    }
  }

  void add(const Tensor& term) {
    const Channels terms(term, outputs_);
    affine([](int) { return 1.f; }, terms);
  }

  void multiply(const Tensor& factor) {
    const Channels factors(factor, outputs_);
    affine(factors, [](int) { return 0.f; });
  }

  void standardize(const Tensor& mean, const Tensor& variance, float epsilon) {
    const Channels means(mean, outputs_), variances(variance, outputs_);
    affine([](int) { return 1.f; }, [&](int i) { return -means(i); });
    affine([&](int i) { return 1 / std::sqrt(variances(i) + epsilon); }, [](int) { return 0.f; });
  }

  void add_residual(const Tensor& tensor) {
    require(stage_ < kAdded, "the operator's steps are malformed");
    stage_ = kAdded, residual = plain(tensor);
  }

  void activate(const std::string& name) {
    require(stage_ < kActivated, "the operator's steps are malformed");
    stage_ = kActivated, activation_ = activation_named(name);
  }

  Epilogue epilogue() const {
    const float* first = factors_.data();
    return {first,
            first + 2 * outputs_,
            first + outputs_,
            first + 3 * outputs_,
            residual.defined() ? values<float>(residual, "residual") : nullptr,
            activation_};
  }

  Tensor residual;

 private:
  // An operand with one value for each output channel, or one for all.
  struct Channels {
    Tensor tensor;
    const float* data;
    bool is_scalar;

    Channels(const Tensor& given, int64_t outputs)
        : tensor(plain(given)),
          data(values<float>(tensor, "bias or factor")),
          is_scalar(tensor.numel() == 1) {
      if (is_scalar || tensor.numel() == outputs) return;
      require(false, "a bias or factor needs ", outputs, " values, got shape ", tensor.shape());
    }
    float operator()(int i) const { return is_scalar ? *data : data[i]; }
  };

  // Appends the step x * factor(channel) + term(channel).
  template <typename Factor, typename Term>
  void affine(const Factor& factor, const Term& term) {
    if (stage_ == kAdded) stage_ = kActivated;
    float* __restrict scale = factors_.data() + (stage_ == kActivated) * outputs_;
    float* __restrict shift = scale + 2 * outputs_;
    for (int i = 0; i < outputs_; ++i) {
      const float by = factor(i);
      scale[i] *= by, shift[i] = shift[i] * by + term(i);
    }
  }

  enum { kFirst, kAdded, kActivated } stage_ = kFirst;
  const int64_t outputs_;
  std::vector<float> factors_;  // the scales before and after the activation, then the shifts
  Activation activation_ = Activation::kNone;
};
