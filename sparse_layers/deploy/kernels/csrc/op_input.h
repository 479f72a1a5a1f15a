// The operator that a saved program's inputs pass first. A part of operator.cc.
//
// Once a channels-last program has run on oneDNN, Paddle takes every oneDNN tensor of that thread
// for channels-last, in all predictors. Our programs give oneDNN no such tensor.

// Has Paddle take this thread's oneDNN tensors as they are. A build without oneDNN has no setting.
void reset_onednn_layout() {
  // Paddle's header for these two needs oneDNN's, and a plain link would fail without oneDNN.
  static const auto settings = reinterpret_cast<void* (*)()>(
      dlsym(RTLD_DEFAULT, "_ZN3phi25OneDNNContextThreadLocals5fetchEv"));
  static const auto set_layout = reinterpret_cast<void (*)(void*, phi::DataLayout)>(dlsym(
      RTLD_DEFAULT,
      "_ZN3phi25OneDNNContextThreadLocals4Body26set_cur_paddle_data_layoutEN6common10DataLayoutE"));
  if (settings && set_layout) set_layout(settings(), phi::DataLayout::NCHW);
}

// Returns a copy, since Paddle may run the next operator in place, and the input is the caller's.
std::vector<Tensor> input(const Tensor& x) {
  reset_onednn_layout();
  return {x.copy_to(x.place(), true)};
}

std::vector<Tensor> input_gradient(const Tensor& gradient) { return {gradient}; }
