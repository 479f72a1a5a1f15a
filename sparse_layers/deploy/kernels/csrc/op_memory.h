// Memory for the operators' outputs. A part of operator.cc.
//
// Paddle takes each tensor from malloc, which hands large blocks back to the system. Their page
// faults then cost a third of an int8 model's time, so freed outputs are kept for the next ones.

class OutputPool : public phi::Allocator {
 public:
  static constexpr size_t kSmallest = 1 << 15;  // malloc keeps smaller blocks itself

  // Returns at least `bytes` bytes, which come back here when their last owner lets go.
  AllocationPtr Allocate(size_t bytes) override {
    const Block block = find(bytes);
    return {new phi::Allocation(block.data, bytes, phi::CPUPlace()),
            [this, block](phi::Allocation* used) {
              delete used;
              keep(block);
            }};
  }

 private:
  static constexpr size_t kMostKept = size_t{1} << 28;
  static constexpr std::align_val_t kAlignment{kCacheLine};

  struct Block {
    void* data;
    size_t bytes;
  };

  // Prefers the block that was freed last, since it is the most likely to be in the cache.
  Block find(size_t bytes) {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      for (auto at = kept_.rbegin(); at != kept_.rend(); ++at) {
        if (at->bytes < bytes || at->bytes > 2 * bytes) continue;
        const Block block = *at;
        kept_.erase(std::next(at).base());
        kept_bytes_ -= block.bytes;
        return block;
      }
    }
    return {operator new(bytes, kAlignment), bytes};
  }

  void keep(Block block) {
    const std::lock_guard<std::mutex> lock(mutex_);
    kept_.push_back(block);
    for (kept_bytes_ += block.bytes; kept_bytes_ > kMostKept; kept_.pop_front()) {
      kept_bytes_ -= kept_.front().bytes;
      operator delete(kept_.front().data, kAlignment);
    }
  }

  std::mutex mutex_;
  std::deque<Block> kept_;
  size_t kept_bytes_ = 0;
};

// Returns a float32 tensor whose values are not set.
Tensor new_tensor(const Shape& shape) {
  static OutputPool* const pool = new OutputPool;  // never destroyed: tensors may outlive statics
  const phi::DDim dims = phi::make_ddim(shape);
  if (phi::product(dims) * sizeof(float) < OutputPool::kSmallest) {
    return paddle::experimental::empty(shape, DataType::FLOAT32, phi::CPUPlace());
  }
  const std::shared_ptr<phi::DenseTensor> tensor = blank_tensor();
  tensor->Resize(dims).AllocateFrom(pool, DataType::FLOAT32);
  return Tensor(tensor);
}

// Returns the cache that belongs to a packed weight. An operator has no state of its own, so caches
// are found by the weight's address, and dropped some calls after its memory has been freed.
std::shared_ptr<GroupedCache> cache_for(const Tensor& packed) {
  constexpr int kCallsPerSweep = 1024;
  struct Entry {
    std::weak_ptr<phi::Allocation> memory;
    std::shared_ptr<GroupedCache> cache;
  };
  static std::mutex mutex;
  static auto& entries = *new std::map<const void*, Entry>;
  static int calls = 0;
  const std::lock_guard<std::mutex> lock(mutex);
  auto found = entries.find(packed.data());
  if (found == entries.end() || found->second.memory.expired() || ++calls == kCallsPerSweep) {
    calls = 0;
    for (auto at = entries.begin(); at != entries.end();) {
      at = at->second.memory.expired() ? entries.erase(at) : std::next(at);
    }
    const auto& memory =
        phi::DenseTensorUtils::GetHolder(static_cast<const phi::DenseTensor&>(*packed.impl()));
    found = entries.emplace(packed.data(), Entry{memory, std::make_shared<GroupedCache>()}).first;
  }
  return found->second.cache;
}
