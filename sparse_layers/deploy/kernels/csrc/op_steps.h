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

// A few floats that a step or a norm takes, with the tensor that holds them.
struct Factor {
  Tensor tensor;
  const float* data;
  int64_t count;

  Factor(const Tensor& given)
      : tensor(plain(given)),
        data(values<float>(tensor, "bias or factor")),
        count(tensor.numel()) {}
};

// An operator's operands, factors and numbers, which its parts take in order.
class Arguments {
 public:
  // Each factor is an operand.
  Arguments(const std::vector<Tensor>& tensors, const std::vector<float>& numbers)
      : tensors_(tensors), numbers_(numbers) {}

  // The factors lie one after another in `table`, since Paddle takes a while for each operand.
  void use_table(const Tensor& table, const std::vector<int>& lengths) {
    table_.emplace(table), lengths_ = &lengths;
  }

  const Tensor& tensor() { return next(tensors_, tensor_); }
  float number() { return next(numbers_, number_); }

  Factor factor() {
    if (!table_) return tensor();
    Factor part = *table_;
    part.count = next(*lengths_, length_);
    require(0 <= part.count && part.count <= table_->count, kMalformed);
    table_->data += part.count, table_->count -= part.count;
    return part;
  }

 private:
  static constexpr const char* kMalformed = "the operator's steps are malformed";

  template <typename T>
  static const T& next(const std::vector<T>& all, size_t& taken) {
    require(taken < all.size(), kMalformed);
    return all[taken++];
  }

  const std::vector<Tensor>& tensors_;
  const std::vector<float>& numbers_;
  std::optional<Factor> table_;  // what is left of it
  const std::vector<int>* lengths_ = nullptr;
  size_t tensor_ = 0, number_ = 0, length_ = 0;
};

// Steps come in this order: affine ones, a residual, an activation, and more affine ones.
class Steps {
 public:
  explicit Steps(int outputs) : outputs_(outputs), factors_(4 * int64_t{outputs}, 0) {
    std::fill_n(factors_.begin(), 2 * int64_t{outputs}, 1);
  }

  // Reads steps from words, each of which takes the next few arguments. Without `takes_residual`,
  // the caller provides that.
  void parse(const std::string& words, Arguments& arguments, bool takes_residual = true) {
    for (size_t start = 0, end; start < words.size(); start = end + 1) {
      end = std::min(words.find(' ', start), words.size());
      const std::string word = words.substr(start, end - start);
      if (word == "add") {
        add(arguments.factor());
      } else if (word == "multiply") {
        multiply(arguments.factor());
      } else if (word == "scale") {
        const float factor = arguments.number(), shift = arguments.number();
        affine([&](int) { return factor; }, [&](int) { return shift; });
      } else if (word == "standardize") {
        const Factor mean = arguments.factor(), variance = arguments.factor();
        standardize(mean, variance, arguments.number());
      } else if (word == "residual") {
        add_residual(takes_residual ? arguments.tensor() : Tensor());
      } else {
        activate(word);
      }
    }
  }

  void add(const Factor& term) {
    const Channels terms(term, outputs_);
    affine([](int) { return 1.f; }, terms);
  }

  void multiply(const Factor& factor) {
    const Channels factors(factor, outputs_);
    affine(factors, [](int) { return 0.f; });
  }

  void standardize(const Factor& mean, const Factor& variance, float epsilon) {
    const Channels means(mean, outputs_), variances(variance, outputs_);
    affine([](int) { return 1.f; }, [&](int i) { return -means(i); });
    affine([&](int i) { return 1 / std::sqrt(variances(i) + epsilon); }, [](int) { return 0.f; });
  }

  void add_residual(const Tensor& tensor) {
    require(stage_ < kAdded, "the operator's steps are malformed");
    stage_ = kAdded, has_residual = true, residual = tensor.defined() ? plain(tensor) : tensor;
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
            activation_,
            has_after_};
  }

  bool has_residual = false;
  Tensor residual;

 private:
  // An operand with one value for each output channel, or one for all.
  struct Channels {
    const float* data;
    bool is_scalar;

    Channels(const Factor& given, int64_t outputs) : data(given.data), is_scalar(given.count == 1) {
      require(is_scalar || given.count == outputs, "a bias or factor needs ", outputs,
              " values, got ", given.count);
    }
    float operator()(int i) const { return is_scalar ? *data : data[i]; }
  };

  // Appends the step x * factor(channel) + term(channel).
  template <typename Scale, typename Term>
  void affine(const Scale factor, const Term term) {
    if (stage_ == kAdded) stage_ = kActivated;
    has_after_ = stage_ == kActivated;
    float* __restrict scale = factors_.data() + (stage_ == kActivated) * outputs_;
    float* __restrict shift = scale + 2 * outputs_;
    for (int i = 0; i < outputs_; ++i) {
      const float by = factor(i);
      scale[i] *= by, shift[i] = shift[i] * by + term(i);
    }
  }

  enum { kFirst, kAdded, kActivated } stage_ = kFirst;
  bool has_after_ = false;
  const int64_t outputs_;
  std::vector<float> factors_;  // the scales before and after the activation, then the shifts
  Activation activation_ = Activation::kNone;
};
