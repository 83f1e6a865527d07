// What a CPU build of torch must be told in C++ before it accepts tensors on "cuda": a current
// device, streams and events that do nothing, generators, and pinned memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>
#include <mutex>

namespace {
using c10::Device, c10::DeviceIndex, c10::Stream;

thread_local DeviceIndex current = 0;

struct Devices final : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  Device getDevice() const override { return {c10::kCUDA, current}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

// Ordinary memory, whose blocks are remembered. Never destroyed, as tensors are freed until exit.
auto& pinned_sizes = *new std::map<const char*, size_t, std::greater<>>;
auto& pinned_lock = *new std::mutex;

struct PinnedBatch final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* block = c10::alloc_cpu(size + 1);
    std::lock_guard held(pinned_lock);
    pinned_sizes[static_cast<char*>(block)] = size;
    return {block, block, release, c10::kCPU};
  }
  static void release(void* block) {
    std::lock_guard held(pinned_lock);
    pinned_sizes.erase(static_cast<char*>(block));
    c10::free_cpu(block);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};
}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Devices);

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedBatch;
    return allocator;
  }
  bool isPinnedPtr(const void* data) const override {
    auto address = static_cast<const char*>(data);
    std::lock_guard held(pinned_lock);
    auto block = pinned_sizes.lower_bound(address);
    return block != pinned_sizes.end() && address <= block->first + block->second;
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" int current_device() { return current; }
extern "C" void set_device(int index) { current = index; }
