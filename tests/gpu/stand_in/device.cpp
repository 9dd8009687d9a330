// Makes "cuda" a device of torch's CPU build. Its memory is the host's and its kernels are the CPU's, but its tensors
// have CUDA's dispatch keys, autocast rules, autograd thread and device checks. It counts bytes, and waits of the host.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <set>
#include <span>

namespace {

using at::Tensor;
using c10::Device;
using c10::IntArrayRef;
using c10::Stream;
using std::optional;

const Device kDevice(c10::kCUDA, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::CUDA);

std::atomic<int64_t> bytes_held, most_bytes_held, host_reads;
thread_local int kernels_running;  // Their own copies to the host and back are no reads.

struct Memory final : c10::Allocator {
  static constexpr size_t kAlignment = 512;  // A block's size is kept this far before it.

  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, nullptr, release, kDevice};
    auto* block = static_cast<std::byte*>(::operator new(kAlignment + size, std::align_val_t(kAlignment)));
    *reinterpret_cast<size_t*>(block) = size;
    most_bytes_held = std::max<int64_t>(most_bytes_held, bytes_held += size);
    std::memset(block + kAlignment, 0xFF, size);  // NaN or -1: nothing may count on zeros.
    return {block + kAlignment, block + kAlignment, release, kDevice};
  }

  static void release(void* data) {
    if (!data) return;
    auto* block = static_cast<std::byte*>(data) - kAlignment;
    bytes_held -= *reinterpret_cast<size_t*>(block);
    ::operator delete(block, std::align_val_t(kAlignment));
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
} memory;

// One device with one stream, on which all work is done by the time that its call returns.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Stream only() { return Stream(Stream::DEFAULT, kDevice); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kDevice; }
  Device exchangeDevice(Device) const override { return kDevice; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
  Stream getStream(Device) const override { return only(); }
  Stream getDefaultStream(Device) const override { return only(); }
  Stream getNewStream(Device, int) const override { return only(); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return only(); }
  Stream exchangeStream(Stream) const override { return only(); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void record(void**, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void destroyEvent(void*, c10::DeviceIndex) const noexcept override {}
};

// The same memory as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  void* data = tensor.numel() ? tensor.data_ptr() : &memory;
  return at::from_blob(data, tensor.sizes(), tensor.strides(), [tensor](void*) {}, at::dtype(tensor.scalar_type()));
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> type, optional<at::Layout>, optional<Device>, optional<bool>,
             optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &memory, kKeys, c10::dtype_or_default(type), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> type, optional<at::Layout>,
                     optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &memory, kKeys, c10::dtype_or_default(type));
}

void resize_storage(c10::StorageImpl& storage, size_t size) {
  auto data = memory.allocate(size);
  if (const size_t kept = std::min(size, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.element_size();
  if (needed > tensor.storage().nbytes()) resize_storage(*tensor.storage().unsafeGetStorageImpl(), needed);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto& own = *tensor.unsafeGetTensorImpl();
  own.set_storage_keep_dtype(std::move(storage));
  strides.empty() ? own.set_sizes_contiguous(sizes) : own.set_sizes_and_strides(sizes, strides);
  own.set_storage_offset(offset);
  return tensor;
}

Tensor& copy(Tensor& target, const Tensor& source, bool is_asynchronous) {
  if (target.is_meta()) return target;
  host_reads += target.is_cpu() && target.numel() && !is_asynchronous && !kernels_running;
  on_host(target).copy_(on_host(source));
  return target;
}

Tensor copy_result(const Tensor& source, const Tensor& target) {
  on_host(target.resize_(source.sizes())).copy_(on_host(source));
  return target;
}

at::Scalar item(const Tensor& tensor) {
  host_reads += !kernels_running;
  return on_host(tensor).item();
}

// Runs the CPU's kernel, after the checks that CUDA's would make.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> kSizedByValues = {"aten::nonzero", "aten::masked_select", "aten::equal",
                                                       "aten::bincount", "aten::_unique2"};
  const std::string& name = op.schema().name();
  const bool indexes = name == "aten::index" || name.starts_with("aten::_index_put");
  const auto check = [&](const c10::IValue& value, bool is_index) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const Tensor& tensor = value.toTensor();
    // A lookup has already turned its mask into indices, by `nonzero`.
    host_reads += is_index && name != "aten::index" && tensor.is_cuda() && tensor.scalar_type() == at::kBool;
    TORCH_CHECK(is_index || !tensor.is_cpu() || tensor.dim() == 0 || (name == "aten::cat" && !tensor.numel()),
                "Expected all tensors to be on the same device, but found cuda:0 and cpu, in ", name);
  };
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  for (const auto& argument : arguments) {
    check(argument, false);
    if (!argument.isList()) continue;
    for (const auto& member : argument.toListRef()) check(member, indexes);
  }
  host_reads += kSizedByValues.contains(name);
  if (name == "aten::histc") arguments[0] = arguments[0].toTensor().to(at::kFloat);  // Only CUDA's takes integers.
  ++kernels_running;
  const std::shared_ptr<void> running(nullptr, [](void*) { --kernels_running; });
  at::native::cpu_fallback(op, stack);
}

[[maybe_unused]] const bool kIsInstalled = (c10::SetAllocator(c10::kCUDA, &memory), true);

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

extern "C" {
int64_t stand_in_held() { return bytes_held; }
int64_t stand_in_peak() { return most_bytes_held; }
int64_t stand_in_reads() { return host_reads; }
void stand_in_reset_peak() { most_bytes_held = bytes_held.load(); }
void stand_in_resize(c10::StorageImpl* storage, size_t size) { resize_storage(*storage, size); }
}

TORCH_LIBRARY(stand_in, library) { library.def("on_host(Tensor tensor) -> Tensor", on_host); }

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("copy_", copy);
  library.impl("_copy_from_and_resize", copy_result);
  library.impl("_local_scalar_dense", item);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  for (const char* name : {"convolution", "convolution_backward"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
}
